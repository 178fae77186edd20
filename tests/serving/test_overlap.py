"""`evaluate` leaves out what the model saw."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import raydebias
from raydebias.images.seen import TRAINED, load_seen
from raydebias.store.folder import Folder
from tests.helpers import ROOT, cli, read_splits, save_noise, search, write_rows
from tests.images.test_copies import blotches, cropped

COUNT = 60


def write_pictures(folder, seeds):
    for seed in seeds:
        (folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        blotches(seed, side=64).save(folder / "ab"[seed % 2] / f"{seed}.png")


def train(folder, source, **sections):
    """The model, its test accuracy, and the paths in each split."""
    data = {"source": str(source), "image_size": 16} | sections.pop("data", {})
    run = search(folder, data=data, search={"trials": 1}, train={"epochs": 10}, **sections).results[0]
    rows = read_splits(folder / "out")
    paths = {split: [path for path, row in rows.items() if row["split"] == split] for split in ("train", "val", "test")}
    return folder / "out" / run["model"], run["test_accuracy"], paths


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    write_pictures(folder / "data", range(COUNT))
    return folder / "data", *train(folder, folder / "data", proxy={"scored_on": "val"})


def copy_into(folder, data, paths, edit=lambda image: image, suffix=".png"):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        edit(Image.open(data / path)).save((folder / path).with_suffix(suffix))


def edited(image):
    return ImageOps.mirror(cropped(image, 0.05, 0, 0, 0.05)).resize((48, 48))


def test_on_its_own_folder_the_held_out_images_are_scored(trained, tmp_path):
    data, model, accuracy, paths = trained
    tested = len(paths["test"])
    alone = shutil.copytree(model, tmp_path / "alone")
    for each in (model, alone):
        card = raydebias.evaluate(each, data)
        assert (card["images"], card["left_out"], card["accuracy"]) == (tested, COUNT - tested, accuracy)
    printed = cli("evaluate", model, "--data", data, "--out", tmp_path / "scores").stdout
    page = (tmp_path / "scores/evaluation.html").read_text(encoding="utf-8")
    assert all(f"Left out: {COUNT - tested} of {COUNT} images" in text for text in (printed, page))


def test_edited_copies_are_left_out_and_new_pictures_are_not(trained, tmp_path):
    data, model, _, paths = trained
    copy_into(tmp_path, data, paths["train"][::2], edited, ".jpg")
    write_pictures(tmp_path, range(100, 110))
    card = raydebias.evaluate(model, tmp_path)
    assert (card["images"], card["left_out"]) == (10, len(paths["train"][::2]))
    assert raydebias.evaluate(model, tmp_path, overrides={"data.copies": "exact"})["left_out"] == 0


def test_a_model_alone_knows_its_pixels_and_copies_beside_their_originals(trained, tmp_path):
    data, model, _, paths = trained
    alone = shutil.copytree(model, tmp_path / "alone")
    copy_into(tmp_path / "data", data, paths["train"][:6], suffix=".bmp")
    copy_into(tmp_path / "data", data, paths["train"][:3], edited, ".jpg")
    write_pictures(tmp_path / "data", range(100, 110))
    card = raydebias.evaluate(alone, tmp_path / "data")
    assert (card["images"], card["left_out"]) == (10, 9)
    assert any("not in its output folder" in warning for warning in card["warnings"])


def test_the_record_is_small_and_holds_no_pictures(trained):
    assert (trained[1] / "trained-on.npz").stat().st_size < 1500 + 32 * COUNT


def test_a_new_image_of_a_trained_id_is_left_out(trained, tmp_path):
    data, model, _, paths = trained
    write_pictures(tmp_path, (100, 102))
    files = {data / paths["train"][0]: "p1", tmp_path / "a/100.png": "p1", tmp_path / "a/102.png": "p2"}
    rows = [{"path": str(path), "label": "a", "id": name} for path, name in files.items()]
    card = raydebias.evaluate(model, write_rows(tmp_path / "labels.csv", rows), overrides={"data.group_column": "id"})
    assert (card["images"], card["left_out"]) == (1, 2)


@pytest.mark.parametrize("split", ["test", "val"])
def test_a_held_out_image_of_a_trained_id_is_left_out(trained, tmp_path, split):
    data, model, _, paths = trained
    write_pictures(tmp_path, (100, 102))
    rows = [
        {"path": str(data / paths["train"][0]), "label": "a", "id": "p1", "split": "train"},
        {"path": "a/100.png", "label": "a", "id": "p1", "split": split},
        {"path": "a/102.png", "label": "a", "id": "p2", "split": split},
        {"path": "a/deleted.png", "label": "a", "id": "p3", "split": "train"},
    ]
    card = raydebias.evaluate(model, write_rows(tmp_path / "labels.csv", rows), overrides={"data.group_column": "id"})
    assert (card["images"], card["left_out"]) == (1, 1)


def test_training_images_alone_are_refused_unless_they_are_kept(trained, tmp_path):
    data, model, _, paths = trained
    copy_into(tmp_path, data, paths["train"])
    with pytest.raises(raydebias.InputError, match=rf"trained on all {len(paths['train'])} images.*overlap=keep"):
        raydebias.evaluate(model, tmp_path)
    card = raydebias.evaluate(model, tmp_path, overrides={"data.overlap": "keep"})
    assert (card["images"], card["left_out"]) == (len(paths["train"]), None)


def test_validation_images_are_scored_only_where_there_are_no_others(trained, tmp_path):
    data, model, _, paths = trained
    copy_into(tmp_path, data, paths["train"] + paths["val"])
    card = raydebias.evaluate(model, tmp_path)
    assert (card["images"], card["left_out"]) == (len(paths["val"]), len(paths["train"]))
    assert "flatters" in card["scored"]


def test_a_refitted_model_on_data_with_no_test_split_is_scored_on_the_one_that_was_cut(tmp_path):
    write_pictures(tmp_path / "data/train", range(COUNT))
    write_pictures(tmp_path / "data/val", range(100, 120))
    model, accuracy, paths = train(tmp_path, tmp_path / "data", proxy={"scored_on": "all_folds"})
    assert np.all(load_seen(Folder.at(model)).uses == TRAINED)
    card = raydebias.evaluate(model, tmp_path / "data")
    assert (card["images"], card["accuracy"]) == (len(paths["test"]), accuracy)


def test_a_test_image_that_was_kept_in_training_too_is_left_out(tmp_path):
    write_pictures(tmp_path / "data/train", range(COUNT))
    write_pictures(tmp_path / "data/test", range(100, 110))
    copy_into(tmp_path / "data/test", tmp_path / "data/train", ["a/0.png", "b/1.png"], edited, ".jpg")
    model, _, _ = train(tmp_path, tmp_path / "data", data={"overlap": "keep"})
    card = raydebias.evaluate(model, tmp_path / "data")
    assert (card["images"], card["left_out"]) == (10, 2)


def test_an_unreadable_image_is_still_named(trained, tmp_path):
    data, model, _, _ = trained
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/a/broken.png").write_bytes(b"no picture")
    with pytest.raises(raydebias.InputError, match=r"cannot be read:\s+a/broken\.png"):
        raydebias.evaluate(model, tmp_path / "data")


@pytest.mark.parametrize("kept", [0, 10, 500])
def test_a_damaged_record_is_named(trained, tmp_path, kept):
    data, model, _, _ = trained
    record = shutil.copytree(model, tmp_path / "model") / "trained-on.npz"
    record.write_bytes(record.read_bytes()[:kept])
    with pytest.raises(raydebias.InputError, match=r"trained-on\.npz.*damaged"):
        raydebias.evaluate(tmp_path / "model", data)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_model_scores_everything_and_says_that_it_has_no_record(version):
    card = raydebias.evaluate(ROOT / f"tests/stored/model-{version}", ROOT / "tests/stored/study-2/images")
    assert (card["images"], card["left_out"]) == (10, None)
    assert any("no record of its training images" in warning for warning in card["warnings"])


@pytest.mark.parametrize("layout", ["column", "P{}", "{}"])
def test_new_photos_of_a_training_patient_are_left_out_of_another_file(tmp_path, layout):
    def write(name, patients):
        rows = []
        for number, patient in enumerate(patients):
            folder = "" if layout == "column" else layout.format(patient)
            path = Path(name, "ab"[patient % 2], folder, f"{number}.png")
            save_noise(tmp_path / path, number + 1000 * len(name))
            rows.append({"path": str(path), "label": "ab"[patient % 2], "Patient ID": patient})
        return tmp_path / name if layout != "column" else write_rows(tmp_path / f"{name}.csv", rows)

    model, _, paths = train(tmp_path, write("first", [number // 3 for number in range(90)]))
    tested = len(paths["test"]) // 3
    alone = shutil.copytree(model, tmp_path / "alone")
    card = raydebias.evaluate(alone, write("second", range(35)))
    assert (card["images"], card["left_out"]) == (5 + tested, 30 - tested)
    assert b"P1" not in load_seen(Folder.at(alone)).ids.tobytes()
