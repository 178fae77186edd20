"""Which ridge proxy feeds the methods and the blind score."""

import pytest
import torch

from raydebias.selection.ridge import RidgeProxies
from raydebias.selection.trust import Assessment, best_proxy, is_outdone, judge, nearest_to_shortcut, sureness


def proxy(accuracy=0.95, z=0, learnable=0.9, errors=400, gain=0.2, **more):
    return Assessment(accuracy=accuracy, errors=errors, learnable=learnable, gain=gain, z=z, **more)


@pytest.mark.parametrize(
    ("errors", "learnable", "trusted"), [(50, 0.9, True), (500, 0.55, False), (50, 0.1, False), (3, 1, False)]
)
def test_a_proxy_is_trusted_only_where_its_errors_can_be_learnt(errors, learnable, trusted):
    assert proxy(errors=errors, learnable=learnable).trusted == trusted


@pytest.mark.parametrize(("shared", "outdone"), [(0, True), (3, True), (5, False), (10, False)])
def test_a_proxy_is_outdone_where_an_earlier_one_mends_most_of_its_errors(shared, outdone):
    rows = torch.arange(100)
    assert is_outdone(rows < 10, torch.stack([rows < 10, rows < shared])) == outdone
    assert not is_outdone(rows < 10, torch.empty(0, 100, dtype=torch.bool))


def test_an_outdone_proxy_is_never_the_best():
    assert best_proxy([proxy(errors=0), proxy(z=9, outdone=True)]) == 0


def test_sureness_compares_the_margins_of_errors_with_the_others():
    assert sureness(torch.tensor([-9, -1, -0.5, 1, 2, 3])) == 0.5
    assert sureness(torch.ones(3)) == 0


@pytest.mark.parametrize(
    ("shallow", "found", "images", "expected"),
    [
        (True, proxy(z=2.5), 999, "found"),
        (False, proxy(z=4.5), 999, "found"),
        (True, proxy(z=1), 999, "cannot tell"),
        (True, proxy(errors=0), 999, "cannot tell"),
        (True, proxy(z=9, outdone=True), 999, "cannot tell"),
        (True, proxy(z=1, sureness=1), 999, "found"),
        (True, proxy(sureness=1, accuracy=0.7), 999, "cannot tell"),
        (True, proxy(sureness=1, learnable=0.3), 999, "cannot tell"),  # Wrong labels.
        (True, proxy(sureness=1, errors=6, learnable=1), 999, "cannot tell"),
        (False, proxy(z=3.5), 999, "cannot tell"),
        (False, proxy(z=2.5), 999, "none"),
        (False, proxy(errors=0), 50, "cannot tell"),
    ],
)
def test_when_a_shortcut_counts_as_found(shallow, found, images, expected):
    assert judge(shallow, [found], images) == expected


@pytest.mark.parametrize(("gain", "expected"), [(0.03, "cannot tell"), (0.24, "found")])
@pytest.mark.parametrize("shallow", [False, True])
def test_on_large_data_a_small_gain_shows_no_shortcut(shallow, gain, expected):
    assert judge(shallow, [proxy(z=5, gain=gain)], 20_000, large=True) == expected


def test_large_data_takes_the_most_accurate_proxy_whose_gain_is_confirmed():
    weak, near, unconfirmed, untrusted = proxy(0.6, 30), proxy(0.97, 5), proxy(0.98, 1), proxy(0.99, 9, learnable=0.5)
    assert nearest_to_shortcut([weak, near, unconfirmed, untrusted], otherwise=0) == 1
    assert nearest_to_shortcut([unconfirmed, untrusted], otherwise=1) == 1


@pytest.mark.parametrize(
    ("stored", "alone"), [({"scored_by_best": True}, True), ({"scored_by_best": False}, False), ({}, False)]
)
def test_other_trusted_proxies_count_in_the_score_unless_the_best_stands_alone(stored, alone):
    rows = torch.arange(40)
    labels, unused = rows % 2, torch.empty(0)
    guesses = torch.stack([labels.where(rows >= 4, 1 - labels), labels.where(rows < 30, 1 - labels)])
    about = {"best": 0, "evidence": 1.0, "proxies": [{"trusted": True}] * 2} | stored
    proxies = RidgeProxies(unused, rows < 0, guesses, unused, unused, unused, about)
    # Right on all of the best proxy's errors and 26 of its other 36, and on none of the second's errors.
    score = proxies.blind_score(rows < 30, labels, unused, 2, rows)
    share = 1 if alone else 0.1**-0.5 / (0.1**-0.5 + 0.25**-0.5)
    assert score == pytest.approx(share * 26 / 36, abs=1e-3)
