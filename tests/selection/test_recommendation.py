"""Which study is recommended."""

import pytest

from raydebias.selection.recommendation import Contender, recommend
from raydebias.store.findings import Cue
from tests.helpers import summary_of

METHODS = ("erm", "heads", "other")


def chosen(scores, objective="blind", guard=True, methods=METHODS, **found):
    contenders = [Contender(score, name == "erm", name != "heads") for score, name in zip(scores, methods, strict=True)]
    return methods[recommend(contenders, objective, summary_of(**found), guard).chosen]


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
    assert chosen(scores, objective) == expected


@pytest.mark.parametrize(
    "found",
    [
        {"proxy_says": "none", "evidence": 0},
        {"proxy_says": "cannot tell", "evidence": 0},
        {"proxy_says": "cannot tell", "evidence": 0.2},
        {"proxy_says": "cannot tell", "cues": [Cue(name="camera tag", accuracy=1, tells="all classes")]},
    ],
)
def test_without_a_shortcut_no_blind_lead_unseats_erm(found):
    assert chosen((0.6, 0.99, 0.9), **found) == "erm"
    assert chosen((0.6, 0.99, 0.9), "group_mean", **found) == "heads"


def test_a_user_may_vouch_for_the_shortcut():
    assert chosen((0.6, 0.99, 0.9), guard=False, proxy_says="cannot tell") == "heads"
    assert chosen((0.6, 0.99, 0.9), guard=False, proxy_says="cannot tell", evidence=0) == "erm"


def test_without_erm_the_others_compete():
    assert chosen((0.6, 0.9), methods=("heads", "other"), proxy_says="none", evidence=0) == "other"


@pytest.mark.parametrize(
    ("proxy_says", "cue", "expected"),
    [
        ("none", {}, "found"),
        ("none", {"of_subject": True}, "cannot tell"),
        ("found", {"of_subject": True}, "found"),
        ("none", {"innocent": "another name"}, "none"),
    ],
)
def test_only_a_cue_outside_the_subject_shows_a_shortcut_by_itself(proxy_says, cue, expected):
    cues = [Cue(name="cue", accuracy=1, tells="all classes", **cue)]
    assert summary_of(proxy_says=proxy_says, cues=cues).shortcut == expected
