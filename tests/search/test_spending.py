"""Batch sizes, samplers, and giving up."""

from types import SimpleNamespace
from unittest import mock

import pytest

from raydebias.config.document import Document, shipped_spaces
from raydebias.config.planner import make_plan
from raydebias.config.ranges import corners
from raydebias.config.sections import SearchSpec
from raydebias.search.spending import Forecast, batch_size
from raydebias.trials.resolve import MethodCatalog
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
    assert batch_size(study, most, 1, has_deadline=False) == expected
    assert batch_size(study, most, 1, has_deadline=True) == 1


@pytest.mark.parametrize(("sampler", "slots", "expected"), [("random", 1, 24), ("random", 2, 12), ("tpe", 2, 6)])
def test_batches_fill_the_slots_and_random_draws_need_no_rounds(sampler, slots, expected):
    study = SimpleNamespace(search=SearchSpec(sampler=sampler), budget=24, ended=0)
    assert batch_size(study, 32, slots, has_deadline=False) == expected


@pytest.mark.parametrize("sampler", ["tpe", "gp", "random"])
def test_each_sampler_proposes_different_trials_within_a_batch(tmp_path, sampler):
    output = search(tmp_path, scripted(), train=BRIEF, search={"trials": 9, "sampler": sampler, "final_seeds": 0})
    assert len({row["train.lr"] for row in output.trials if row["state"] == "complete"}) >= (
        5 if sampler == "gp" else 9
    )  # GP returns to a bound.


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


@pytest.mark.parametrize("name", ["selecmix", "own_images"])
def test_the_main_spaces_have_wide_ranges(name):
    document = Document.read(shipped_spaces()[name])
    document.override({"data.source": "colored-digits"})
    for study in make_plan(document, MethodCatalog()).studies:
        if study.method != "heads":
            assert all(
                study.tree["train"][key]["high"] >= 99.9 * study.tree["train"][key]["low"]
                for key in ("lr", "weight_decay")
            )
        if study.label == "meta_mixup":
            zetas = {config["zeta"] for config in corners(study.tree)}
            assert (max(zetas), study.tree["gamma"]["low"], study.tree["gamma"]["high"]) == (10, 0.5, 0.99)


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


def test_local_trials_change_three_parameters_of_the_defaults_or_the_middles(tmp_path):
    ranges = {"gamma": {"low": 0.5, "high": 0.99}, "zeta": {"low": 2, "high": 8, "log": True}}
    ranges |= {
        "inner_lr": {"low": 0.1, "high": 0.5, "step": 0.1},
        "mixing": {"kind": "uniform", "upper": {"low": 0.2, "high": 0.6}},
    }
    output = search(tmp_path, scripted(), methods={"meta_mixup": ranges}, search={"trials": 9, "sampler": "local"})
    first, *others = output.trials
    keys = {"gamma": 0.85, "zeta": 4, "inner_lr": 0.3, "mixing.upper": 0.4, "train.lr": 1e-3}
    assert {key: first[key] for key in keys} == pytest.approx(keys)
    changed = [{key for key in keys if row[key] != first[key]} for row in others]
    assert max(map(len, changed)) == 3 and set().union(*changed) == set(keys)
