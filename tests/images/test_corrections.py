import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

import raydebias
from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from raydebias.images.readers import corrections
from raydebias.images.readers.choose import list_data
from raydebias.trials.known_bias import is_marked, with_spread_bias
from tests.helpers import ROOT, class_folders, cli, pixels_dataset, search, shapes, space_file, without_ray, write_rows

CLEAN = "path,label,bias,exclude\ncat/0.png,dog,,\ncat/1.png,,dark,\ncat/2.png,,,yes\ncat/3.png,cat,,\n"


def table(source, corrections=None):
    """Each image's split, label, bias value, and whether a person checked it."""
    dataset = prepare(DataSpec(source=str(source), corrections=corrections and str(corrections)))
    return {item.name: (item.split, item.label, item.bias, item.checked) for item in dataset.images.items}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n").replace("yes", "TRUE"),
        lambda text: text.replace("/", "\\").replace("path,label", "Path, Label"),
        lambda text: text.replace("cat/", "./cat/") + "\n,,,\ngone.png,,,\ncat/4.png,,,no\ncat/0.png,dog\n",
    ],
)
def test_corrections_change_what_they_name_and_nothing_else(tmp_path, change):
    class_folders(tmp_path, each=30)
    expected = table(tmp_path)
    expected["cat/0.png"] = (expected["cat/0.png"][0], "dog", "", True)
    expected["cat/1.png"] = (expected["cat/1.png"][0], "cat", "dark", False)
    del expected["cat/2.png"]
    (path := tmp_path / "my fixes.csv").write_text(change(CLEAN), encoding="utf-8")
    for name in ("corrections (1).csv", "to-mark.csv"):  # Neither is a label file.
        shutil.copy(path, tmp_path / name)
    assert table(tmp_path, path) == expected and (tmp_path / "cat/2.png").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "cat/99.png,dog\n", "line 6: the data has no image 'cat/99.png'"),
        (CLEAN + "cat/5.png,dgo\n", "Did you mean 'dog'"),
        (CLEAN + "cat/0.png,cat\n", "an earlier line"),
        (CLEAN + "cat/5.png,,,maybe\n", "yes or no"),
        (CLEAN + "cat/5.png,,Dark,\n", "'Dark' and 'dark'"),
        ("path,note\ncat/0.png,x\n", "any of label, bias, exclude and confirm"),
        ("path,confirm\ncat/0.png,cat\n", "confirm is yes or no"),
    ],
)
def test_a_faulty_correction_names_its_cause(tmp_path, text, cause):
    class_folders(tmp_path / "images")
    (tmp_path / "fixes.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        table(tmp_path / "images", tmp_path / "fixes.csv")


def listed(folder, text):
    class_folders(folder / "images")
    (folder / "fixes.csv").write_text(text)
    return list_data(DataSpec(source=str(folder / "images"), corrections=str(folder / "fixes.csv")))


def test_only_a_changed_or_confirmed_label_is_checked_and_each_kind_is_counted(tmp_path):
    rows = ["0.png,dog,,,", "1.png,cat,dark,,", "2.png,cat,,,Yes", "3.png,,dark,,no", "4.png,,,x,", "5.png,cat,,no,"]
    listing = listed(tmp_path, "path,label,bias,exclude,confirm\n" + "".join(f"cat/{row}\n" for row in rows))
    assert [item.name for item in listing.items if item.checked] == ["cat/0.png", "cat/2.png"]
    counts = "labels changed: 1, labels confirmed: 1, bias values: 2, images excluded: 1"
    assert f"Applied 5 corrections ({counts})." in listing.notes


@pytest.mark.parametrize(
    ("column", "meant"),
    [
        *((name, "exclude") for name in ("excluded", "exlude", "Exclude?", "drop", "to_remove", "keep")),
        *((name, "label") for name in ("lable", "labels", "new_label", "newLabel", "class")),
        *((name, "bias") for name in ("bais", "bias value")),
        *((name, "confirm") for name in ("confirmed", "comfirm", "checked")),
    ],
)
def test_a_misspelt_column_is_named(tmp_path, column, meant):
    with pytest.raises(InputError, match=re.escape(f"'{column}': did you mean '{meant}'?")):
        listed(tmp_path, f"path,label,{column}\ncat/0.png,,yes\n")


@pytest.mark.parametrize("column", ["checked", "new_label", "drop"])
def test_a_stored_study_passes_over_a_look_alike_column(tmp_path, column):
    class_folders(tmp_path / "data")
    path = write_rows(tmp_path / "edits.csv", [{"path": "cat/0.png", "label": "dog", column: "yes"}])
    listing = list_data(DataSpec(source=str(tmp_path / "data"), corrections=str(path)), resumed=True)
    assert listing.corrections == {"cat/0.png": {"label": "dog"}}


def test_unrelated_columns_are_passed_over(tmp_path):
    own = "notes, reviewer, date, old label, exclude_reason, id, width, source"
    listing = listed(tmp_path, f"path,label,split,prediction,confidence,group,{own}\ncat/0.png,dog{',x' * 12}\n")
    unread = f"These columns of the corrections are not read: {own}."
    assert f"Applied 1 correction (labels changed: 1). {unread}" in listing.notes


def test_too_many_corrections_are_refused_before_any_is_looked_up(tmp_path, monkeypatch):
    monkeypatch.setattr(corrections, "MAX_ROWS", 3)
    monkeypatch.setattr("raydebias.images.table.MAX_ROWS", 30)
    with pytest.raises(InputError, match="more than 3 rows"):
        listed(tmp_path, CLEAN + "gone.png,dog\n" * 40)


def test_names_in_latin_1_are_printed_and_lead_back_from_the_audits_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders("data", each=20)
    shutil.copy("data/cat/0.png", b"data/cat/fa\xe7ade.png")
    words = ["audit", "--data=data", "--set=model.backbone=mlp", "--set=proxy.epochs=1"]
    assert b"cat/fa\xe7ade.png" in cli(*words, "--out=out").stdout_bytes
    header, *lines = Path("out/splits.csv").read_bytes().splitlines()
    (line,) = (line for line in lines if line.startswith(b"cat/fa\xe7ade.png"))
    Path("fixes.csv").write_bytes(header + b",bias\n" + line + b",dark\n")
    assert "Applied 1 correction" in cli(*words, "--out=again", "--set=data.corrections=fixes.csv").output


def test_an_absolute_path_may_be_named_by_last_parts_that_fit_one_image(tmp_path):
    rows = [{"path": str(tmp_path / name), "label": name[:3]} for name in class_folders(tmp_path)]
    spec = DataSpec(source=str(write_rows(tmp_path / "labels.csv", rows)), corrections=str(tmp_path / "fixes.csv"))
    (tmp_path / "fixes.csv").write_text("path,label\ncat/0.png,dog\n")
    assert list_data(spec).corrections == {str(tmp_path / "cat/0.png"): {"label": "dog"}}
    for name, cause in (("0.png", "several images have"), ("at/0.png", "has no image")):
        (tmp_path / "fixes.csv").write_text(f"path,label\n{name},dog\n")
        with pytest.raises(InputError, match=cause):
            list_data(spec)


@pytest.mark.parametrize("command", ["audit", "train", "tune", "evaluate"])
@pytest.mark.slow
def test_every_command_says_how_many_corrections_it_applied(tmp_path, monkeypatch, caplog, command):
    monkeypatch.chdir(tmp_path)
    class_folders("data", each=20)
    Path("fixes.csv").write_text(CLEAN)
    quick = {"data.corrections": "fixes.csv", "model.backbone": "mlp", "proxy.epochs": 1, "train.epochs": 1}
    overrides = {"data.corrections": "fixes.csv"} if command == "evaluate" else quick
    space = space_file(tmp_path, search={"trials": 1})
    model = ROOT / "tests/stored/model-1"
    words = {"train": ["--method", "erm"], "tune": ["--space", space], "evaluate": [model]}.get(command, [])
    said = "Applied 3 corrections (labels changed: 1, bias values: 1, images excluded: 1)."
    sets = [f"--set={key}={value}" for key, value in overrides.items()]
    assert said in cli(command, *words, "--data=data", "--out=out", *sets).output
    with without_ray(), caplog.at_level(logging.INFO, "raydebias"):
        result = getattr(raydebias, command)(*words[-1:], data="data", out="out", overrides=overrides)
    assert said in (result["warnings"] if isinstance(result, dict) else caplog.messages)


@pytest.fixture
def partly_filled(tmp_path):
    rows = shapes(tmp_path)
    blanked = [row | {"bias": ""} if row["split"] == "train" and at % 7 > 1 else row for at, row in enumerate(rows)]
    return write_rows(tmp_path / "full.csv", rows), write_rows(tmp_path / "part.csv", blanked)


def test_known_values_are_spread(partly_filled):
    full, part = (prepare(DataSpec(source=str(path), copies="exact")) for path in partly_filled)
    filled = with_spread_bias(pixels_dataset(part))
    assert (is_marked(full.pooled), is_marked(part.pooled)) == (False, True) and filled.summary.spread["known"] == 86
    assert torch.equal(filled.bias, pixels_dataset(full).bias) and filled.summary.usual_bias == full.summary.usual_bias


def test_marks_on_test_images_and_very_few_marks_steer_nothing(partly_filled, tmp_path):
    (marks := tmp_path / "marks.csv").write_text("path,bias\n379.png,red\n")
    assert not is_marked(prepare(DataSpec(source=str(partly_filled[0]), corrections=str(marks))).pooled)
    marks.write_text("path,bias\n0.png,red\n1.png,blue\n")
    plain = write_rows(tmp_path / "plain.csv", shapes(tmp_path), "path", "label", "split")
    assert not is_marked(prepare(DataSpec(source=str(plain), corrections=str(marks))).pooled)


def test_marks_that_all_follow_the_class_steer_nothing(tmp_path):
    rows = shapes(tmp_path, ratio=1, each=40)
    blanked = [row | {"bias": ""} if at % 7 > 3 else row for at, row in enumerate(rows)]
    assert not is_marked(prepare(DataSpec(source=str(write_rows(tmp_path / "labels.csv", blanked)))).pooled)


@pytest.mark.slow
def test_spread_values_serve_the_objective_and_the_methods(partly_filled, tmp_path):
    def searched(path, objective):
        sections = {"data": {"source": str(path)}, "methods": {"group_dro": {}}, "search": {"objective": objective}}
        return search(tmp_path / f"{path.stem}-{objective}", model={"backbone": "mlp"}, **sections)

    full, part = partly_filled
    outputs = searched(full, "group_mean"), searched(part, "auto"), searched(full, "auto")
    assert [output.study["objective"] for output in outputs] == ["group_mean", "group_mean", "blind"]
    assert [row["objective"] for row in outputs[0].trials] == [row["objective"] for row in outputs[1].trials]
