"""Batch sizes, samplers, starting from a neighbouring ratio, and giving up."""

from types import SimpleNamespace
from unittest import mock

import pytest

from raydebias.config.document import Document, shipped_spaces
from raydebias.config.planner import make_plan
from raydebias.config.sections import SearchSpec
from raydebias.search.forecast import Forecast
from raydebias.search.spending import batch_size
from raydebias.trials.catalog import MethodCatalog
from tests.helpers import outcomes, scripted, search

BRIEF = {"epochs": 1}


@pytest.mark.parametrize(
    ("batch", "budget", "most", "expected"),
    [
        ("auto", 4, 32, 1),
        ("auto", 12, 32, 4),
        ("auto", 48, 32, 16),
        ("auto", 100, 20, 20),
        (8, 9, 32, 8),
        (64, 99, 5, 5),
    ],
)
def test_a_study_has_at_least_three_batches_unless_it_is_told_otherwise(batch, budget, most, expected):
    study = SimpleNamespace(search=SearchSpec(batch=batch), budget=budget, ended=0)
    assert batch_size(study, most, has_deadline=False) == expected
    assert batch_size(study, most, has_deadline=True) == 1


@pytest.mark.parametrize("sampler", ["tpe", "gp", "random"])
def test_each_sampler_proposes_different_trials_within_a_batch(tmp_path, sampler):
    output = search(tmp_path, scripted(), train=BRIEF, search={"trials": 9, "sampler": sampler, "final_seeds": 0})
    assert len({row["train.lr"] for row in output.trials if row["state"] == "complete"}) >= (
        5 if sampler == "gp" else 9
    )  # GP returns to a bound.


def test_a_study_starts_from_the_best_trials_of_the_next_lower_ratio(tmp_path):
    matrix = {"data.bias_ratio": [0.95, 0.5, 0.8]}
    output = search(tmp_path, scripted(), train=BRIEF, matrix=matrix, search={"trials": 12, "final_seeds": 0})
    rows = {ratio: [row for row in output.trials if row["data.bias_ratio"] == ratio] for ratio in (0.5, 0.8, 0.95)}
    for lower, higher in ((0.5, 0.8), (0.8, 0.95)):
        best = sorted(rows[lower], key=lambda row: (-row["objective"], row["number"]))[:3]
        expected = [row["train.lr"] for row in best if row["train.lr"] != rows[higher][0]["train.lr"]]
        assert [row["train.lr"] for row in rows[higher][1 : 1 + len(expected)]] == expected


def test_a_method_that_is_clearly_behind_is_given_up_but_never_erm(tmp_path):
    useless = {"train": {"lr": {"low": 1e-9, "high": 1e-8}}}
    sections = {
        "methods": {
            "good": {"method": "logit_adjust", "eta": 0, "train": {"lr": 3e-3}},
            "erm": useless,
            "logit_adjust": useless,
        },
        "train": {"epochs": 1, "min_steps": 20},
        "search": {"trials": 24, "give_up": True, "final_seeds": 0, "objective": "accuracy", "batch": 8},
    }
    output = search(tmp_path, **sections)
    assert {name: study["budget"] for name, study in output.study["studies"].items()} == {
        "good": 1,
        "erm": 24,
        "logit_adjust": 16,
    }
    before = outcomes(output)
    assert len(before) == 41 and outcomes(search(tmp_path, **sections)) == before


@pytest.mark.parametrize("name", ["meta_mixup", "selecmix", "own_images"])
def test_the_main_spaces_have_wide_ranges(name):
    document = Document.read(shipped_spaces()[name])
    document.override({"data.source": "colored-digits"})
    for study in make_plan(document, MethodCatalog()).studies:
        if study.method != "heads":
            assert all(
                study.tree["train"][key]["high"] >= 99.9 * study.tree["train"][key]["low"]
                for key in ("lr", "weight_decay")
            )
        if study.method == "meta_mixup":
            zero, others = study.tree["zeta"]["choices"]
            assert (zero, others["high"], study.tree["gamma"]["low"], study.tree["gamma"]["high"]) == (0, 10, 0.5, 0.99)


def test_a_final_run_is_expected_to_take_as_long_as_a_trial_alone():
    leader = SimpleNamespace(number=0, value=1, user_attrs={"seconds": 10, "batch": [0, 1, 2]})
    study = mock.Mock(settled=False, waiting=4, running=[], budget=7, leaders=[leader])
    study.spec = SimpleNamespace(name="erm", label="erm")
    forecast = Forecast()
    forecast.note_end("erm", 10, final=False)
    assert forecast.progress({study: 2}, [], 1, study).seconds_left == 4 * 10 + 2 * 30
    forecast.note_end("erm", 50, final=True)
    study.settled = True
    assert forecast.progress({study: 2}, ["erm"], 1, study).seconds_left == 50
