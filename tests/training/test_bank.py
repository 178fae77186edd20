import pytest
import torch

from raydebias.maths import linear
from raydebias.training.bank import Bank, Candidate, out_of_fold


@pytest.mark.parametrize("logit_values", [1, 200, 2**24])
def test_heads_scored_together_give_what_each_gives_alone(monkeypatch, logit_values):
    monkeypatch.setattr(linear, "LOGIT_VALUES", logit_values)
    torch.manual_seed(0)
    bank = Bank([Candidate(None, 0, 1)] * 5, torch.randn(5, 4, 8, 3), torch.randn(30, 7), torch.arange(30) % 3)
    alone = [out_of_fold(bank.features, bank.coefficients[head], bank.folds) for head in range(5)]
    torch.testing.assert_close([*bank.each_held_out()], alone)
