"""A setting is obeyed or refused, and a stored study goes on as it began."""

import json
import shutil

import pytest

from raydebias import InputError, Output
from raydebias.api import tuning
from raydebias.models.choice import DEFAULT_BACKBONE
from raydebias.report.page import retrain_command
from raydebias.report.summary import Summary
from raydebias.store.folder import Folder
from raydebias.store.output import read_manifest
from raydebias.trials.resolve import DataFacts, resolve
from tests.helpers import ROOT, cli, search, shapes, write_rows

FROZEN = {"backbone": "auto"}
TRAINED = {"backbone": "resnet18.a1_in1k", "pretrained": True}
GCE_SETTINGS = {"epochs": 1, "lr": 0.1, "q": 0.5, "folds": 3, "batch_size": 8, "screen_labels": False}


def proxies(plan, side, stored=None):
    facts = {study.name: DataFacts(side, marked=False) for study in plan.studies}
    return [choice.proxy for choice in resolve(plan, facts, stored).choices.values()]


def resolved(model, proxy):
    plan, _ = tuning.plan_search({"methods": ["erm"], "model": model, "proxy": proxy}, None, None, None, None)
    return proxies(plan, 224)[0]


@pytest.mark.parametrize("model", [FROZEN, TRAINED])
@pytest.mark.parametrize(("key", "value"), GCE_SETTINGS.items())
def test_a_gce_setting_on_a_pretrained_backbone_needs_the_gce_proxy(model, key, value):
    for kind in ("auto", "ridge"):
        with pytest.raises(InputError, match=rf"proxy\.{key}: .* --set proxy\.kind=gce"):
            resolved(model, {key: value, "kind": kind})
    proxy = resolved(model, {key: value, "kind": "gce"})
    assert (proxy.kind, getattr(proxy, key)) == ("gce", value)


@pytest.mark.parametrize("model", [FROZEN, TRAINED])
def test_settings_that_ridge_proxies_obey_are_taken(model):
    assert resolved(model, {"screen_labels": True, "guard": False, "cv_folds": 3, "seed": 1}).kind == "ridge"


@pytest.mark.parametrize(
    "command", [["audit"], ["train", "--method", "erm"], ["tune", "--space", "own_images", "--dry-run"]]
)
def test_every_command_refuses_it(tmp_path, command):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, each=10, tested=2))
    done = cli(*command, "--data", data, "--out", tmp_path / "out", "--set", "proxy.epochs=9")
    assert done.exit_code == 2
    assert "proxy.epochs: only the gce proxy" in done.output


@pytest.mark.parametrize("name", ["study-1", "study-2", "own-images-3", "pretrained-2"])
def test_a_stored_study_neither_screens_nor_takes_folds(tmp_path, name):
    stored = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "study")
    plan, out = tuning.plan_search(stored / "space.yaml", stored / "out", None, None, None)
    for study, proxy in zip(plan.studies, proxies(plan, 8, read_manifest(out)), strict=True):
        assert (proxy.kind, proxy.scored_on, proxy.screen_labels) == ("gce", "val", False)
        assert study.defaults["train"]["min_steps"] == 1


def test_a_new_cell_of_a_stored_study_is_judged_as_the_old_ones(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/study-2", tmp_path / "study")
    plan, out = tuning.plan_search(stored / "space.yaml", stored / "out", None, None, None)
    manifest = read_manifest(out)
    for entry in manifest.studies.values():
        entry.cell = {"data.seed": 1}
    assert proxies(plan, 8, manifest)[0].scored_on == "val"
    assert proxies(plan, 8)[0].scored_on == "enough_folds"


def as_format_3(out, changes):
    """Rewrites a study as that release stored it, when it took these settings and ignored them."""
    study = json.loads((out / "study.json").read_bytes())
    old = {"model.frozen": False, "model.pretrained": False, "proxy.screen_labels": False}
    study["format"] = 3
    study["defaults"] |= old
    for entry in study["studies"].values():
        del entry["scored_on"], entry["findings"]
        for key, value in (old | changes).items():
            section, field = key.split(".")
            study["space"][section][field] = entry["settings"][section][field] = value
    (out / "study.json").write_text(json.dumps(study))


@pytest.mark.slow
def test_a_stored_study_resumes_with_settings_that_were_ignored(tmp_path, default_backbone):
    data = {"source": str(write_rows(tmp_path / "labels.csv", shapes(tmp_path, each=10, tested=2)))}
    data |= {"copies": "exact", "grey_levels": "full", "page": 1, "overlap": "keep"}
    data |= {"find_splits": False, "dicom": False, "group_column": "none"}
    search(tmp_path, data=data, model={"pretrained": True}, search={"trials": 1})
    as_format_3(tmp_path / "out", {"model.pretrained": True, "proxy.epochs": 7})
    sections = {"data": data, "model": {"pretrained": True, "frozen": False}, "proxy": {"epochs": 7}}
    output = search(tmp_path, **sections, search={"trials": 2})
    assert [row["state"] for row in output.trials] == ["complete"] * 2
    entry = read_manifest(Folder.at(output.path)).studies["erm"]
    assert (entry.model.backbone, entry.model.frozen) == (DEFAULT_BACKBONE, True)
    assert (entry.proxy_kind, entry.scored_on) == ("ridge", "all_folds")
    assert cli("tune", "--space", tmp_path / "space.yaml", "--out", output.path, "--dry-run").exit_code == 0
    summary = Summary(Output(output.path))
    assert "screen_labels" not in retrain_command(summary.entries[0], summary)


@pytest.mark.parametrize("space", ["corrupted_cifar10", "bffhq", "label_noise", "waterbirds"])
def test_a_shipped_space_takes_pretrained_weights(space):
    plan, _ = tuning.plan_search(space, None, None, None, {"model": TRAINED})
    proxy = proxies(plan, 32)[0]
    assert proxy.kind == ("ridge" if space == "label_noise" else "gce")
