import csv
import importlib
import inspect
import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import raydebias
from raydebias.learners.registry import LEARNERS
from raydebias.methods.base import Method, Stage
from raydebias.methods.registry import BUILT_IN, find_method
from raydebias.methods.stackable import Stackable
from tests.helpers import ROOT, class_folders, cli, space_file

CLASSES = ("<b>", "=SUM(A1)")


def imported_by(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raydebias", *map(str, words)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    class_folders(folder / "images", CLASSES)
    output = raydebias.train("erm", data=folder / "images", out=folder / "out", overrides={"proxy.epochs": 1})
    return folder / "out" / output.results[0]["model"], folder / "images"


def test_help_needs_no_torch():
    assert "click" in (modules := imported_by("tune", "--help")) and "torch" not in modules


@pytest.mark.slow
def test_training_and_predicting_need_no_ray(trained, tmp_path):
    model, images = trained
    assert not {"ray", "optuna"} & imported_by("predict", model, images)
    assert not {"ray", "torch._dynamo"} & imported_by("train", "--method", "erm", "--data", images, "--out", tmp_path)


def test_status_needs_no_torch(trained):
    assert "torch" not in imported_by("status", trained[0].parents[2])


def test_methods_prints_a_line_for_each():
    assert [line.split()[0] for line in cli("methods").stdout.splitlines()] == [*BUILT_IN, "heads"]


def test_every_method_in_the_package_is_listed():
    written = set()
    for file in (ROOT / "raydebias/methods").glob("*.py"):
        module = importlib.import_module(f"raydebias.methods.{file.stem}")
        for _, value in inspect.getmembers(module, inspect.isclass):
            if issubclass(value, Method) and not issubclass(value, Stage):
                written.add(value)
    names = [line.split()[0] for line in cli("methods").stdout.splitlines()]
    assert written - {Method, Stackable} <= {find_method(name) for name in names if name not in LEARNERS}


def test_own_images_takes_the_other_mixing(trained):
    settings = ("--set", "methods.meta_mixup.mixing.kind=beta", "--set", "methods.meta_mixup.mixing.alpha=2")
    assert (
        "mixing.alpha: 2" in cli("tune", "--space", "own_images", "--data", trained[1], "--dry-run", *settings).stdout
    )


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path):
    result = cli("tune", "--space", "meta_mixup", "--dry-run", "--trials", 5, "--out", tmp_path / "out")
    assert "12 studies, 60 trials and 36 final runs" in result.stdout and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["tune", "--space", "metamixup"], "'meta_mixup'"),
        (["tune", "--space", "meta_mixup", "--set", "train.lr"], "KEY=VALUE"),
        (["tune", "--space", "meta_mixup", "--data", "no/such"], "does not exist"),
        (["tune", "--space", "own_images"], "--data"),
        (["train", "--method", "emr"], "unknown method"),
        (["train", "--method", "erm", "--set", "train.lr={low: 0.1, high: 1}"], "`tune`"),
        (["status", ROOT / "tests"], "holds no search"),
        (["report", ROOT / "tests"], "holds no search"),
        (["predict", ROOT / "tests", ROOT], "not a model"),
        (["audit", "--data", ROOT / "pyproject.toml"], "not a folder"),
    ],
)
def test_a_users_fault_is_one_message_and_status_2(words, cause):
    result = cli(*words)
    assert result.exit_code == 2 and cause in result.stderr and result.stderr.count("Error") == 1


def test_predict_matches_load_model_and_keeps_names_as_text(trained, tmp_path):
    model, images = trained
    assert cli("predict", model, images, "--out", tmp_path / "p.csv").exit_code == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "p.csv").read_text())))
    pixels = torch.from_numpy(np.stack([Image.open(row["path"]) for row in rows])).permute(0, 3, 1, 2) / 255
    confidences, labels = raydebias.load_model(model)(pixels).softmax(dim=1).max(dim=1)
    assert [row["prediction"] for row in rows] == [("<b>", "'=SUM(A1)")[label] for label in labels]
    assert len(rows) == 20 and [float(row["confidence"]) for row in rows] == pytest.approx(
        confidences.tolist(), abs=1e-5
    )


def test_one_bad_image_loses_no_other_prediction(trained, tmp_path):
    (tmp_path / "bad.jpg").write_text("not a picture")
    result = cli("predict", *trained, tmp_path / "bad.jpg")
    assert result.exit_code == 2 and "bad.jpg" in result.stderr and len(result.stdout.splitlines()) == 21


def test_audit_names_every_fault_and_keeps_names_as_text(tmp_path):
    class_folders(tmp_path / "images", CLASSES)
    (tmp_path / "images/<b>/copy.png").write_bytes((tmp_path / "images/<b>/0.png").read_bytes())
    (tmp_path / "images/<b>/broken.png").write_text("")
    result = cli("audit", "--data", tmp_path / "images", "--out", tmp_path / "out")
    page = (tmp_path / "out/audit.html").read_text(encoding="utf-8")
    assert result.exit_code == 0 and "<b>" not in page and "&lt;b&gt;" in page
    for expected in ("broken.png", "copy.png", "mislabelled", "Cannot tell"):
        assert expected in result.stdout and expected in page


def documented_plug_in(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(encoding="utf-8"), re.DOTALL)
    (folder / "focal.py").write_text(code, encoding="utf-8")
    return {"focal": {"method": "focal.py:Focal", "power": {"low": 0, "high": 4}}}


@pytest.mark.slow
def test_the_documented_plug_in_is_searchable_and_its_study_can_move(tmp_path):
    (first := tmp_path / "first").mkdir()
    space_file(first, methods=documented_plug_in(first))
    assert cli("tune", "--space", first / "space.yaml", "--out", tmp_path / "out").exit_code == 0
    moved = first.rename(tmp_path / "moved")
    assert cli("tune", "--space", moved / "space.yaml", "--out", tmp_path / "out", "--trials", 4).exit_code == 0
    trials = raydebias.Output(tmp_path / "out").trials
    assert len({row["power"] for row in trials}) == 4 and trials[0]["method"] == "focal.py:Focal"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("class Mine: pass", "subclass"),
        ("import raydebias as r\nclass Mine(r.Method):\n class Config(r.Settings):\n  x: int", "default for x"),
        ("import raydebias as r\nclass Mine(r.Method):\n class Config(r.Settings):\n  state: int = 1", "named state"),
    ],
)
def test_a_faulty_plug_in_names_the_cause(tmp_path, code, cause):
    (tmp_path / "mine.py").write_text(code)
    result = cli("train", "--method", f"{tmp_path}/mine.py:Mine")
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it asks GNU's OpenMP, which torch has on Linux")
def test_waiting_threads_do_not_spin():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run(
        [sys.executable, "-c", "import raydebias, torch"],
        env=environment | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert "GOMP_SPINCOUNT = '0'" in done.stderr
