"""Which ridge probe feeds the methods and the blind score."""

import pytest
import torch

from raydebias.examine.proxies.ridge import (
    Assessment,
    RidgeProxy,
    best_probe,
    is_outdone,
    judge_shortcut,
    nearest_to_shortcut,
    scoring_probes,
    sureness,
)
from tests.helpers import findings_of


def probe(accuracy=0.95, z=0, learnable=0.9, errors=400, gain=0.2, **more):
    return Assessment(accuracy=accuracy, errors=errors, learnable=learnable, gain=gain, z=z, **more)


@pytest.mark.parametrize(
    ("errors", "learnable", "trusted"), [(50, 0.9, True), (500, 0.55, False), (50, 0.1, False), (3, 1, False)]
)
def test_a_probe_is_trusted_only_where_its_errors_can_be_learnt(errors, learnable, trusted):
    assert probe(errors=errors, learnable=learnable).trusted == trusted


@pytest.mark.parametrize(("shared", "outdone"), [(0, True), (3, True), (5, False), (10, False)])
def test_a_probe_is_outdone_where_an_earlier_one_mends_most_of_its_errors(shared, outdone):
    rows = torch.arange(100)
    assert is_outdone(rows < 10, torch.stack([rows < 10, rows < shared])) == outdone
    assert not is_outdone(rows < 10, torch.empty(0, 100, dtype=torch.bool))


def test_an_outdone_probe_is_never_the_best():
    assert best_probe([probe(errors=0), probe(z=9, outdone=True)]) == 0


def test_sureness_compares_the_margins_of_errors_with_the_others():
    assert sureness(torch.tensor([-9, -1, -0.5, 1, 2, 3])) == 0.5
    assert sureness(torch.ones(3)) == 0


@pytest.mark.parametrize(
    ("shallow", "found", "images", "expected"),
    [
        (True, probe(z=2.5), 999, "found"),
        (False, probe(z=4.5), 999, "found"),
        (True, probe(z=1), 999, "cannot tell"),
        (True, probe(errors=0), 999, "cannot tell"),
        (True, probe(z=9, outdone=True), 999, "cannot tell"),
        (True, probe(z=1, sureness=1), 999, "found"),
        (True, probe(sureness=1, accuracy=0.7), 999, "cannot tell"),
        (True, probe(sureness=1, learnable=0.3), 999, "cannot tell"),  # Wrong labels.
        (True, probe(sureness=1, errors=6, learnable=1), 999, "cannot tell"),
        (False, probe(z=3.5), 999, "cannot tell"),
        (False, probe(z=2.5), 999, "none"),
        (False, probe(errors=0), 50, "cannot tell"),
    ],
)
def test_when_a_shortcut_counts_as_found(shallow, found, images, expected):
    assert judge_shortcut(shallow, [found], images) == expected


@pytest.mark.parametrize(("gain", "expected"), [(0.03, "cannot tell"), (0.24, "found")])
@pytest.mark.parametrize("shallow", [False, True])
def test_on_large_data_a_small_gain_shows_no_shortcut(shallow, gain, expected):
    assert judge_shortcut(shallow, [probe(z=5, gain=gain)], 20_000, large=True) == expected


@pytest.mark.parametrize(("z", "expected"), [(2.5, "cannot tell"), (4.5, "found")])
def test_on_subjects_alone_only_a_decisive_gain_shows_a_shortcut(z, expected):
    assert judge_shortcut(True, [probe(z=z, sureness=1)], 999, subjects=True) == expected


def test_large_data_takes_the_most_accurate_probe_whose_gain_is_confirmed():
    weak, near, unconfirmed, untrusted = probe(0.6, 30), probe(0.97, 5), probe(0.98, 1), probe(0.99, 9, learnable=0.5)
    assert nearest_to_shortcut([weak, near, unconfirmed, untrusted], otherwise=0) == 1
    assert nearest_to_shortcut([unconfirmed, untrusted], otherwise=1) == 1


@pytest.mark.parametrize("alone", [True, False])
def test_other_trusted_probes_count_in_the_score_unless_the_data_is_large(alone):
    rows = torch.arange(40)
    labels = rows % 2
    guesses = torch.stack([labels.where(rows >= 4, 1 - labels), labels.where(rows < 30, 1 - labels)])
    findings = findings_of(guesses, labels, scoring=scoring_probes([probe(), probe()], 0, large=alone))
    # Right on all of the best probe's errors and 26 of its other 36, and on none of the second's errors.
    score = RidgeProxy(findings, {}).blind_score(rows < 30, labels, rows >= 0, 2)
    share = 1 if alone else 0.1**-0.5 / (0.1**-0.5 + 0.25**-0.5)
    assert score == pytest.approx(share * 26 / 36, abs=1e-3)
