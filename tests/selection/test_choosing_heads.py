"""The bank's heads are chosen on other images than those that score the choice."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from raydebias.config.sections import ResolvedProxy
from raydebias.examine.proxies.ridge import RidgeProxy
from raydebias.images.dataset import Split
from raydebias.learners import bank as scored_bank
from raydebias.selection.validation import Validation
from raydebias.store.findings import Probe
from raydebias.training.bank import Bank, BankConfig, Candidate
from tests.helpers import findings_of

IMAGES, FOLDS = 200, 5


def score(coefficients, features, labels, outdone=()):
    """A bank with one head against each probe."""
    count = len(coefficients)
    probes = [Probe(name=str(number), outdone=number in outdone) for number in range(count)]
    findings = findings_of(labels.expand(count, -1), labels, probes=probes)
    no_target = torch.zeros_like(labels, dtype=torch.bool)
    factory = SimpleNamespace(train=Split(features, labels, None), dataset=SimpleNamespace(target=no_target))
    validation = Validation(factory, RidgeProxy(findings, {}), ResolvedProxy(kind="ridge", scored_on="all_folds"))
    every_fold = coefficients[:, None].expand(-1, FOLDS + 1, -1, -1)
    bank = Bank([Candidate(number, 1, 1e-4) for number in range(count)], every_fold, features, findings.folds)
    with mock.patch.object(scored_bank, "train_bank", return_value=bank):
        return scored_bank.score_bank(validation, BankConfig(), "accuracy")


@pytest.fixture
def noise():
    generator = torch.Generator().manual_seed(0)
    coefficients, features = (torch.randn(shape, generator=generator) for shape in ((300, 301, 2), (IMAGES, 300)))
    return coefficients, features, torch.arange(IMAGES) % 2


def test_the_luckiest_of_many_random_heads_score_chance(noise):
    scored = score(*noise)
    accuracy = (scored.held_out(16).argmax(dim=1) == noise[2]).float().mean()
    assert scored.scores[scored.best(16), -1].min() > 0.54
    assert accuracy == pytest.approx(0.5, abs=0.07)


def test_no_head_against_an_outdone_probe_is_chosen(noise):
    assert sorted(score(*noise, outdone=range(290)).best(16)) == list(range(290, 300))
