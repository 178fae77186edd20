"""A search that began with a shipped space resumes from what it stored, whatever that space holds now."""

import json
import logging
import shutil

import pytest

from raydebias import InputError, Output
from raydebias.api import tuning
from raydebias.config import document
from tests.helpers import ROOT, TINY, outcomes, without_ray

FIRST = TINY | {
    "methods": {"erm": {}, "mixup": {}},
    "matrix": {"data.bias_ratio": [0.9]},
    "search": {"trials": 2, "final_seeds": 0},
}
LATER = FIRST | {
    "train": {"epochs": 2},
    "model": {"head_width": 9},
    "methods": {"erm": {}, "cvar_dro": {}},
    "matrix": {"data.label_noise": [0, 0.1]},
}
FLAGS = {"train.epochs": 1, "model.head_width": 4}


@pytest.fixture
def ship(tmp_path, monkeypatch):
    path = tmp_path / "shipped/demo.yaml"
    path.parent.mkdir()
    monkeypatch.setattr(document, "shipped_spaces", lambda: {"demo": path})
    monkeypatch.setenv("RAYDEBIAS_OUT", str(tmp_path / "runs"))
    return lambda tree: path.write_text(json.dumps(tree))


def tune(space="demo", **options):
    with without_ray():
        return tuning.tune(space, **options)


def planned(space="demo", out=None, data=None, trials=None, overrides=None):
    return tuning.plan_search(space, out, data, trials, overrides)[0]


@pytest.mark.slow
def test_a_changed_shipped_space_resumes_and_extends(ship, caplog):
    ship(FIRST)
    first = tune(overrides=FLAGS)
    before = outcomes(first)
    ship(LATER)
    assert outcomes(tune(overrides=FLAGS)) == before
    with caplog.at_level(logging.INFO, "raydebias"):
        assert outcomes(tune()) == before
    assert "goes on with the settings that it began with" in caplog.text
    more = tune(trials=3)
    assert more.path == first.path
    assert [row["label"] for row in more.trials] == ["erm"] * 3 + ["mixup"] * 3
    assert all(row in outcomes(more) for row in before)
    added = planned(overrides={"methods.lff": {}, "matrix.data.bias_ratio": [0.9, 0.8]})
    assert len(added.studies) == 6
    assert {study.tree["train"]["epochs"] for study in added.studies} == {1}
    with pytest.raises(InputError, match=r"model\.head_width: was 4, now 5"):
        planned(overrides=FLAGS | {"model.head_width": 5})


def test_a_small_first_search_grows_into_the_space_of_its_day(ship):
    ship(FIRST)
    flags = {"methods": {"own": {"method": "erm"}}, "methods.own.train.epochs": 1, "data.bias_ratio": 0.8}
    tune(trials=1, overrides=flags)
    ship(LATER)
    plan = planned()
    assert plan.search.trials == 2
    assert {study.label for study in plan.studies} == {"own", "erm", "mixup"}
    assert plan.space["matrix"] == {"data.bias_ratio": [0.8, 0.9]}


def test_flags_that_fit_only_the_stored_space_still_find_its_folder(ship):
    ship(FIRST | {"methods": {"own": {"method": "erm"}}})
    flags = {"methods.own.train.epochs": 1}
    tune(trials=1, overrides=flags)
    ship(LATER)
    assert [study.label for study in planned(overrides=flags).studies] == ["own"]


def test_an_edited_copy_is_the_users_own(ship, tmp_path):
    ship(FIRST)
    output = tune(trials=1, overrides=FLAGS)
    (tmp_path / "demo.yaml").write_text(json.dumps(FIRST | {"proxy": {"epochs": 2}}))
    with pytest.raises(InputError, match=r"proxy\.epochs: was 1, now 2"):
        planned(tmp_path / "demo.yaml", output.path, overrides=FLAGS)


@pytest.mark.parametrize("out", sorted(ROOT.glob("tests/stored/*/out")), ids=lambda path: path.parent.name)
def test_every_fixture_is_planned_from_its_own_space(ship, tmp_path, out):
    data = out.with_name("images")
    out = shutil.copytree(out, tmp_path / "out")
    study = json.loads((out / "study.json").read_bytes())
    study["name"] = "demo"
    if "shipped" in study:
        study["shipped"] = study["space"]
    (out / "study.json").write_text(json.dumps(study))
    ship(LATER)
    plan = planned(out=out, data=data, trials=20)
    stored = Output(out).study["studies"]
    assert {study.name for study in plan.studies} == set(stored)
    for study in plan.studies:
        assert study.tree.items() <= stored[study.name]["settings"]["methods"][study.label].items()
    with pytest.raises(InputError, match=r"train\.warmup: was 0\.0, now 0\.5"):
        planned(out=out, data=data, overrides={"train.warmup": 0.5})
    with pytest.raises(InputError, match=r"data\.seed: was 0, now 4"):
        planned(out=out, data=data, overrides={"data.seed": 4})
