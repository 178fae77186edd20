"""Which study is recommended."""

import pytest

from raydebias.selection.pick import pick, shortcut_state
from raydebias.store.manifest import ProxySummary

METHODS = ("erm", "heads", "other")


def picked(scores, objective="blind", guard=True, methods=METHODS, **found):
    summary = {"evidence": 1, "hard_train": 40, "hard_val": 10, "images": 1000, "shortcut": "found"}
    summary |= {"proxies": ["one"]} | found
    return methods[pick(scores, methods, objective, ProxySummary.model_construct(**summary), guard)]


@pytest.mark.parametrize(
    ("odds", "hard", "state"),
    [(20, 99, "found"), (4, 99, "cannot tell"), (2, 99, "cannot tell"), (20, 3, "cannot tell")],
)
def test_a_gce_proxys_state(odds, hard, state):
    assert shortcut_state(ProxySummary.model_construct(odds=odds, hard_train=hard)) == state


@pytest.mark.parametrize("objective", ["blind", "group_mean"])
@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((0.6, 0.8, 0.82), "heads"),
        ((0.6, 0.8, 0.9), "other"),
        ((0.8, 0.79, 0.7), "erm"),
        ((0.8, 0.8, 0.8), "erm"),
        ((0.8, 0.79, 0.81), "erm"),
        ((0.8, 0.79, 0.9), "other"),
    ],
)
def test_the_better_of_erm_and_the_heads_wins_a_close_race(scores, objective, expected):
    assert picked(scores, objective) == expected


@pytest.mark.parametrize(
    "found",
    [
        {"shortcut": "none", "evidence": 0},
        {"shortcut": "cannot tell", "evidence": 0},
        {"shortcut": "cannot tell"},  # As studies of formats 2 and 3 stored it.
        {"shortcut": None, "odds": 4, "evidence": 0.2},
        {"shortcut": None, "odds": 20, "hard_train": 3},
    ],
)
def test_without_a_shortcut_no_blind_lead_unseats_erm(found):
    assert picked((0.6, 0.99, 0.9), **found) == "erm"
    assert picked((0.6, 0.99, 0.9), "group_mean", **found) == "heads"


def test_with_a_gce_proxy_that_shows_a_shortcut_the_leader_wins():
    assert picked((0.6, 0.61), methods=("erm", "other"), proxies=[], shortcut=None, odds=20) == "other"


def test_a_user_may_vouch_for_the_shortcut():
    assert picked((0.6, 0.99, 0.9), guard=False, shortcut="cannot tell") == "heads"
    assert picked((0.6, 0.99, 0.9), guard=False, shortcut="cannot tell", evidence=0) == "erm"


def test_without_erm_the_others_compete():
    assert picked((0.6, 0.9), methods=("heads", "other"), shortcut="none", evidence=0) == "other"
