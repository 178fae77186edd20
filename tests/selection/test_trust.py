"""Which ridge proxy feeds the methods and the blind score."""

import pytest
import torch

from raydebias.selection.ridge import RidgeProxies
from raydebias.selection.trust import Assessment, nearest_to_shortcut


def proxy(accuracy, z, learnable=0.9):
    return Assessment(accuracy=accuracy, errors=400, learnable=learnable, gain=0.1, z=z)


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
