"""The bank's heads are chosen on other images than those that score the choice."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from raydebias.data.dataset import Split
from raydebias.methods.heads import Heads
from raydebias.selection.ridge import RidgeProxies
from raydebias.training.heads import Bank, Candidate
from raydebias.trials import heads

IMAGES, FOLDS = 200, 5


def pick(coefficients, features, labels, outdone=()):
    """From a bank with one head against each proxy."""
    count, folds, nothing = len(coefficients), torch.arange(IMAGES) % FOLDS, torch.zeros(IMAGES, dtype=torch.bool)
    about = {"proxies": [{"view": at, "penalty": "light", "outdone": at in outdone} for at in range(count)]}
    proxies = RidgeProxies(folds, nothing, labels.expand(count, -1), None, None, None, about)
    split = Split(features, labels, None)
    validation = SimpleNamespace(proxy=proxies, factory=SimpleNamespace(train=split), scored=split, hard=nothing)
    every_fold = coefficients[:, None].expand(-1, FOLDS + 1, -1, -1)
    bank = Bank([Candidate(at, 1, 1e-4) for at in range(count)], every_fold, features, folds)
    with mock.patch.object(heads, "train_bank", return_value=bank):
        _, logits, rows = heads.pick_heads(validation, Heads.Config(averaged=16), "accuracy")
    return float((logits.argmax(dim=1) == labels).float().mean()), rows


@pytest.fixture
def noise():
    generator = torch.Generator().manual_seed(0)
    coefficients, features = (torch.randn(shape, generator=generator) for shape in ((300, 301, 2), (IMAGES, 300)))
    return coefficients, features, torch.arange(IMAGES) % 2


def test_the_luckiest_of_many_random_heads_score_chance(noise):
    accuracy, rows = pick(*noise)
    assert min(row["objective"] for row in rows if row["chosen"]) > 0.54
    assert accuracy == pytest.approx(0.5, abs=0.07)


def test_no_head_against_an_outdone_proxy_is_chosen(noise):
    _, rows = pick(*noise, outdone=range(290))
    assert [at for at, row in enumerate(rows) if row["chosen"]] == [*range(290, 300)]
