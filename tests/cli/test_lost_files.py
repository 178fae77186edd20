"""No command destroys a file that it did not write."""

import errno
import hashlib
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import onnx
import pytest
from torch import nn

import raydebias
from raydebias import InputError
from raydebias.images.readers.tables import read_rows
from raydebias.store import ownership
from raydebias.store.folder import Folder
from raydebias.store.written import Written
from tests.helpers import ROOT, class_folders, cli, space_file

STORED = ROOT / "tests/stored"
QUICK = {"model.backbone": "mlp", "proxy.epochs": 1, "train.epochs": 1}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A working folder with a model, and pictures with their label file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(STORED / "study-3/out/best-trials/erm/trial-0", "model")
    names = class_folders("data", each=20)
    Path("data/labels.csv").write_text("path,label\n" + "".join(f"{name},{name[:3]}\n" for name in names))


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def call(command, out):
    if command == "train":
        return raydebias.train("erm", data="data", overrides=QUICK, out=out)
    if command == "tune":
        return raydebias.tune("own_images", data="data", out=out, dry_run=True)
    if command == "audit":
        return raydebias.audit("data", overrides=QUICK, out=out)
    return raydebias.evaluate("model", "data", out=out)


@pytest.mark.parametrize("words", [("predict", "model", "data/cat/2.png"), ("export", "model")])
@pytest.mark.parametrize(
    "out",
    [
        *("data/cat/0.png", "data/cat/2.png", "data/cat/new.JPG", "~/data/cat/0.png", "no-suffix"),
        *("data/labels.csv", "missing/../data/labels.csv", "linked/labels.csv", "soft.onnx", "hard.csv"),
        *("model/model.json", "model/model.safetensors", "model/backbone.safetensors"),
    ],
)
def test_one_file_goes_over_no_input_picture_or_model(words, out):
    shutil.copy("data/cat/0.png", "no-suffix")
    Path("linked").symlink_to("data")
    Path("soft.onnx").symlink_to("model/model.safetensors")
    Path("hard.csv").hardlink_to("data/cat/0.png")
    before = contents()
    result = cli(*words, "--out", out)
    assert result.exit_code == 2 and out in result.stderr and contents() == before


def test_predictions_replace_earlier_ones_unless_those_are_read_or_annotated():
    Path("p.csv").touch()
    for folder, lines in (("data/cat", 21), ("data", 41)):
        assert cli("predict", "model", folder, "--out", "p.csv").exit_code == 0
        assert len(Path("p.csv").read_text().splitlines()) == lines
    assert "one of the inputs" in cli("predict", "model", "./p.csv", "--out", Path("p.csv").absolute()).stderr
    Path("p.csv").write_text(annotated := Path("p.csv").read_text().replace("\n", ",note\n"))
    assert cli("predict", "model", "data", "--out", "p.csv").exit_code == 2 and Path("p.csv").read_text() == annotated


@pytest.mark.slow
def test_an_export_replaces_an_earlier_one_but_no_other_model_from_torch():
    for _ in range(2):
        assert cli("export", "model", "--out", "model.onnx").exit_code == 0
    theirs = onnx.load("model.onnx")
    del theirs.metadata_props[:]
    onnx.save(theirs, "model.onnx")
    before = contents()
    assert cli("export", "model", "--out", "model.onnx").exit_code == 2 and contents() == before


def test_a_heat_map_replaces_an_earlier_one_but_no_picture():
    shutil.copy("data/dog/0.png", "data/cat/0-1.png")
    Path("data/cat/0-1-2.png").symlink_to("../dog/1.png")
    before = contents()
    for _ in range(2):
        (row,) = raydebias.predict("model", "data/cat/1.png", heat_maps="data/cat")
        assert row["heat_map"] == "data/cat/0-1-3.png" and before.items() <= contents().items()


@pytest.mark.parametrize("command", ["train", "tune", "audit", "evaluate"])
@pytest.mark.parametrize("name", ["checkpoints/erm/seed-0/best.pt", "study.json", "audit.json", "evaluation.json"])
def test_a_folder_of_other_files_is_refused_untouched(command, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text('{"accuracy": 1}')
    with pytest.raises(InputError, match=r"new or empty folder|not written by raydebias"):
        call(command, "out")
    assert contents("out") == {path: b'{"accuracy": 1}'}


def test_a_link_to_other_files_is_not_empty_and_a_report_needs_a_search():
    Path("out").mkdir()
    Path("out/models").symlink_to("../model")
    before = contents()
    assert "models" in cli("tune", "--space", space_file("data"), "--out", "out").stderr
    Path("data/space.yaml").unlink()
    assert cli("report", "data").exit_code == 2 and contents() == before


@pytest.mark.slow
def test_commands_share_a_folder_while_their_names_are_free():
    Path("out/backbones").mkdir(parents=True)
    for litter in (".DS_Store", ".lock", "backbones/0123abcd.safetensors"):
        Path("out", litter).touch()
    call("audit", "out")
    Path("out/notes.txt").write_text("mine")
    Path("out/results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"own: results\.csv\."):
        call("train", "out")
    Path("out/results.csv").unlink()
    for command in ("train", "evaluate", "audit", "train", "evaluate"):
        call(command, "out")
    trained = Path("out/splits.csv").read_bytes()
    found = raydebias.audit("data", overrides=QUICK | {"data.seed": 5}, out="out")
    assert Path("out/splits.csv").read_bytes() == trained and found["lists"]["splits.csv"] == "splits-2.csv"
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("study", sorted(STORED.glob("*/out")), ids=lambda path: path.parent.name)
def test_a_folder_of_every_format_is_known(study):
    assert ownership.SEARCH.wrote(Folder.at(study))


def test_an_audit_that_kept_no_digests_is_known_and_its_lists_stay():
    Path("out").mkdir()
    Path("out/audit.json").write_text(json.dumps({"shortcut": "none", "cues": [], "to_mark_digest": "0"}))
    Path("out/contradicting.csv").write_text("path,label\ncat/0.png,dog\n")
    assert call("audit", "out")["lists"]["contradicting.csv"] == "contradicting-2.csv"
    assert Path("out/contradicting.csv").read_text() == "path,label\ncat/0.png,dog\n"


@pytest.mark.parametrize(("mark", "name"), [("", "to-mark.csv"), ("dark", "to-mark-2.csv")])
def test_an_older_audits_list_to_mark_is_replaced_only_if_unedited(mark, name):
    written = "path,label,bias\ncat/0.png,cat,"
    digest = hashlib.blake2b(written.encode(), digest_size=12).hexdigest()
    Path("out").mkdir()
    Path("out/audit.json").write_text(json.dumps({"shortcut": "none", "cues": [], "to_mark_digest": digest}))
    Path("out/to-mark.csv").write_text(written + mark)
    assert call("audit", "out")["lists"]["to-mark.csv"] == name
    assert (Path("out/to-mark.csv").read_text() == written + mark) == bool(mark)


def test_an_edited_list_stays_and_the_new_one_is_written_beside_it():
    names = call("audit", "data/out")["lists"]
    assert sorted(names.values()) == ["contradicting.csv", "splits.csv", "suspect-labels.csv", "to-mark.csv"]
    assert len(Path("data/out/splits.csv").read_text().splitlines()) == 41
    for name in names:
        with Path("data/out", name).open("a") as file:
            file.write("cat/0.png,train,dog,dog\n")
    edited = {name: Path("data/out", name).read_bytes() for name in names}
    words = [f"--set={key}={value}" for key, value in QUICK.items()]
    for _ in range(2):
        result = cli(
            "audit", "--data=data", "--out=data/out", *words, "--set=data.corrections=data/out/suspect-labels.csv"
        )
        assert "Applied 1 correction" in result.output and "out/contradicting-2.csv" in result.stdout
    assert edited == {name: Path("data/out", name).read_bytes() for name in names}
    assert "cat/0.png,dog," in Path("data/out/splits-2.csv").read_text() and not list(Path("data/out").glob("*-3.csv"))


def test_an_unedited_list_is_replaced_unless_it_was_given():
    out = Folder.at("out")
    assert [Written(out).write_list("a.csv", data) for data in (b"1", b"2")] == ["a.csv", "a.csv"]
    Path("link.csv").symlink_to("out/a.csv")
    assert Written(out).write_list("a.csv", b"3", given=["link.csv"]) == "a-2.csv"
    assert (out.read("a.csv"), out.read("a-2.csv")) == (b"2", b"3")


def test_predictions_of_a_vendor_or_with_an_edited_cell_stay():
    assert cli("predict", "model", "data", "--out", "p.csv").exit_code == 0
    Path("p.csv").write_text(Path("p.csv").read_text().replace("data/cat/0.png", "data/cat/9.png"))
    Path("vendor.csv").write_text("path,prediction\ncat/0.png,cat\n")
    before = contents()
    assert [cli("predict", "model", "data", "--out", name).exit_code for name in ("p.csv", "vendor.csv")] == [2, 2]
    assert contents() == before


def test_other_data_and_other_models_get_a_default_folder_each():
    sources = [shutil.copytree("data", f"{site}/photos") for site in ("north", "south")]
    modules = [nn.Sequential(nn.Flatten(), nn.Linear(192, 2)) for _ in range(2)]
    options = {"classes": "cat,dog", "image_size": 8, "scale": "0..1"}

    def pages():
        audits = [raydebias.audit(source, overrides=QUICK) for source in sources]
        scores = [raydebias.evaluate(module, source, **options) for module in modules for source in sources]
        return [each["page"] for each in audits + scores]

    first = pages()
    assert len(set(first)) == 6 and pages() == first


@pytest.mark.parametrize("writes", range(4))
def test_an_evaluation_that_filled_the_disk_runs_again(writes):
    call("evaluate", "first")  # So that the cache needs no room.
    faults = itertools.chain([None] * writes, itertools.repeat(OSError(errno.ENOSPC, "No space left")))
    with mock.patch("os.fsync", side_effect=faults), pytest.raises(raydebias.RunError, match="No space"):
        call("evaluate", "out")
    assert call("evaluate", "out")["images"] == 40 and not list(Path("out").glob("*kept*"))


def test_a_carriage_return_in_a_name_stays_in_its_cell():
    shutil.copy("data/cat/0.png", "data/cat/a\r=b.png")
    assert cli("predict", "model", "data/cat/a\r=b.png", "--out", "p.csv").exit_code == 0
    assert [row[0] for _, row in read_rows(Path("p.csv"))] == ["path", "data/cat/a\r=b.png"]
