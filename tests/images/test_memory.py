"""Data in Python's usual containers: parts of an ImageFolder, pandas frames, and Hugging Face Datasets."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import raydebias
from raydebias import InputError
from raydebias.api.arguments import as_source
from raydebias.config.sections import DataSpec
from raydebias.images.decoding.pictures import Framing, load_picture
from raydebias.images.readers.choose import list_data
from tests.helpers import ROOT, class_folders

MODEL = ROOT / "tests/stored/model-1"


def contents(data, **settings):
    """Each image's pixels and label."""
    listing = list_data(DataSpec(source=as_source(data), **settings))
    pairs = zip(listing.pictures(), listing.items, strict=True)
    return [(load_picture(picture, Framing(8)).tobytes(), item.label) for picture, item in pairs]


def items(data, **settings):
    return list_data(DataSpec(source=as_source(data), **settings)).items


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = class_folders("pets")
    return pd.DataFrame({"image": [f"pets/{name}" for name in names], "label": [name[:3] for name in names]})


def hub(frame):
    dataset = datasets.Dataset.from_dict(frame.to_dict("list")).cast_column("image", datasets.Image())
    return dataset.cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))


def test_parts_of_image_folders_keep_the_folders_names(tmp_path):
    class_folders(tmp_path / "digits", [str(number) for number in range(11)], each=1)
    class_folders(tmp_path / "more", ("7", "9"), each=2, first_seed=50)
    digits, more = (ImageFolder(tmp_path / name) for name in ("digits", "more"))
    whole = contents(tmp_path / "digits") + contents(tmp_path / "more")
    assert contents(digits + more) == whole
    assert contents(Subset(digits, torch.tensor([8, 2]))) == [whole[8], whole[2]] and whole[8][1] == "7"
    nested = Subset(ConcatDataset([Subset(more, [3, 0]), digits + more]), [0, 1, 4, -1])
    assert contents(nested) == [whole[14], whole[11], whole[2], whole[14]]
    unnamed = TensorDataset(torch.rand(1, 3, 8, 8), torch.tensor([1]))
    assert contents(more + unnamed)[-1][1] == "9"
    with pytest.raises(InputError, match="Give that part `classes`"):
        contents(digits + more + unnamed)


@pytest.mark.parametrize(
    ("transform", "labels"), [(torch.tensor, "abc"), (lambda label: 2 - label, "abc"), (lambda label: label % 2, "010")]
)
def test_names_follow_a_target_transform_unless_it_merges_classes(tmp_path, transform, labels):
    class_folders(tmp_path, "abc", each=1)
    assert [item.label for item in items(ImageFolder(tmp_path, target_transform=transform))] == list(labels)


FORMS = {
    "frame": lambda frame: frame,
    "indexed by path": lambda frame: frame.astype({"label": "category"}).set_index("image"),
    "of Path objects": lambda frame: frame.assign(image=frame.image.map(Path), boxes=[np.eye(4)] * 20),
    "of arrays": lambda frame: frame.assign(image=[np.asarray(Image.open(path)) for path in frame.image]),
    "columns": lambda frame: (frame.image, frame.label),
    "NumPy columns": lambda frame: (frame.image.to_numpy(str), frame.label.to_numpy()),
    "hub": hub,
    "hub of paths": datasets.Dataset.from_pandas,
    "hub with a transform": lambda frame: hub(frame).with_transform(lambda batch: 1 / 0),
    "hub reordered": lambda frame: hub(frame[::-1]).select(range(19, -1, -1)),
    "hub with one split": lambda frame: datasets.DatasetDict(train=hub(frame)),
    "hub streamed": lambda frame: hub(frame).to_iterable_dataset(),
    "hub columns": lambda frame: (hub(frame)["image"], frame.label),
    "subset of hub": lambda frame: Subset(hub(frame), range(20)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_table_reads_and_predicts_as_its_folder_does(frame, form):
    data = FORMS[form](frame)
    assert contents(data) == contents(Path("pets").absolute())
    expected = [row["confidence"] for row in raydebias.predict(MODEL, "pets")]
    assert [row["confidence"] for row in raydebias.predict(MODEL, data)] == expected


def test_predictions_keep_the_paths_as_they_were_given(frame):
    for images in (frame, frame.image, frame.image[::-1][::-1], frame.image.to_numpy(), map(Path, frame.image)):
        assert [row["path"] for row in raydebias.predict(MODEL, images)] == list(frame.image)


def test_a_frames_other_columns_work_as_a_label_files_do(frame):
    frame = frame.assign(split=["train", "test"] * 10, who=np.arange(20) // 4 * 1.0, site="north")
    frame["bias"] = pd.array([1, None] * 10, "Int64")
    table = frame.rename(columns={"image": "photo", "label": "dx"})
    found = items(table, path_column="photo", label_column="dx", group_column="who")
    assert [(item.label, item.split, item.bias, item.group) for item in found[3:5]] == [
        ("cat", "test", "", "0"),
        ("cat", "train", "1", "1"),
    ]
    assert "north" in found[0].extra
    inside = frame.assign(image=frame.image.str.removeprefix("pets/"))
    assert contents(inside, image_folder=str(Path("pets").absolute())) == contents(frame)


def test_a_hub_dataset_keeps_its_splits(frame):
    parts = {"train": hub(frame[:12]), "validation": hub(frame[12:15]), "test": hub(frame[15:])}
    assert [item.split for item in items(datasets.DatasetDict(parts))] == ["train"] * 12 + ["val"] * 3 + ["test"] * 5
    with pytest.raises(InputError, match="not train, validation or test: extra"):
        items(datasets.DatasetDict(parts, extra=parts["test"]))
    unlabelled = parts["test"].map(lambda _: {"label": -1}, input_columns="label")
    assert len(items(datasets.DatasetDict(parts, test=unlabelled))) == 15


def test_a_hub_dataset_in_an_archive_is_read_and_its_masks_are_not(frame):
    archive = shutil.make_archive("pets", "zip", ".", "pets")
    zipped = frame.assign(image=[f"zip://{path}::{archive}" for path in frame.image], mask=frame.image[0])
    dataset = hub(zipped[["mask", "image", "label"]]).cast_column("mask", datasets.Image())
    assert contents(dataset) == contents(frame)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame[:0], "no images"),
        (lambda frame: frame.rename(columns={"label": "dx"}), r"data\.label_column"),
        (lambda frame: frame.assign(image="gone/" + frame.image), r"data\.image_folder"),
        (lambda frame: frame.assign(label=[["cat", "dog"]] * 20), "several labels"),
        (lambda frame: pd.concat([frame, frame.label], axis=1), "columns are named 'label'"),
        (lambda frame: (frame, frame.label), "holds DataFrame, Series"),
        (lambda frame: ([frame.image[0], Image.new("L", (8, 8))], ["a", "b"]), "all pictures or all paths"),
        (lambda frame: hub(frame.assign(image="gone.png")), r"gone\.png, cannot be read"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(frame, change, cause):
    with pytest.raises(InputError, match=cause):
        items(change(frame))


def test_a_frame_trains_and_a_hub_dataset_is_scored(frame):
    raydebias.train("erm", data=frame, out="out", overrides={"train.epochs": 1, "proxy.epochs": 1})
    assert set(pd.read_csv("out/splits.csv").path) == {str(Path(path).absolute()) for path in frame.image}
    assert raydebias.load_model("out/models/erm/seed-0").classes == ["cat", "dog"]
    assert raydebias.evaluate(MODEL, hub(frame))["correct"] == raydebias.evaluate(MODEL, "pets")["correct"]
