"""Each picture is decoded once, and its split is its own."""

import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.data import pictures
from raydebias.data.dataset import map_array
from raydebias.data.decoding import fact_store
from raydebias.data.pictures import Framing
from raydebias.data.planting import planted_values
from raydebias.data.sources import prepare
from tests.helpers import class_folders, save_noise, shapes, write_rows


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))


def load(path, **settings):
    """The dataset, each image's split, and how many images were decoded for it."""
    with mock.patch.object(pictures, "load_picture", wraps=pictures.load_picture) as decode:
        dataset = prepare(DataSpec(source=str(path), **settings))
    splits = {name: split for split, names in dataset.inventory["names"].items() for name in names}
    return dataset, splits, decode.call_count


def test_only_new_pictures_are_decoded_and_no_other_moves(tmp_path):
    names = class_folders(images := tmp_path / "images", each=150)
    _, first, decoded = load(images)
    assert decoded == 300 and all(
        30 <= count <= 60 for split, count in Counter(first.values()).items() if split != "train"
    )
    for seed in range(10):
        save_noise(images / f"cat/new-{seed}.png", 1000 + seed)
    _, second, decoded = load(images)
    assert decoded == 10 and first.items() <= second.items()
    shutil.copytree(images, tmp_path / "copy")
    relabelled = [{"path": name, "label": "ab"[row % 3 == 0]} for row, name in enumerate(reversed(names))]
    assert load(write_rows(tmp_path / "copy/labels.csv", relabelled))[1:] == (first, 0)


def test_one_share_does_not_move_the_other_split(tmp_path):
    class_folders(images := tmp_path / "images", each=60)
    tested = [
        {name for name, split in load(images, **settings)[1].items() if split == "test"}
        for settings in ({}, {"val_share": 0.4}, {"image_size": 16}, {"seed": 1})
    ]
    assert tested[0] == tested[1] == tested[2] != tested[3]


@pytest.mark.parametrize("seed", range(8))
def test_the_smallest_data_still_fills_every_split(tmp_path, seed):
    class_folders(tmp_path / "images", each=3)
    dataset, splits, _ = load(tmp_path / "images", seed=seed)
    assert set(splits.values()) == {"train", "val", "test"} and set(dataset.labels("train").tolist()) == {0, 1}


def test_an_edited_file_is_read_again(tmp_path):
    class_folders(images := tmp_path / "images")
    load(images)
    pixels = save_noise(images / "cat/0.png", 99)
    dataset, splits, decoded = load(images)
    row = dataset.inventory["names"][splits["cat/0.png"]].index("cat/0.png")
    assert decoded == 1 and np.array_equal(dataset.inputs(splits["cat/0.png"])[row], pixels)


def test_a_truncated_store_is_rebuilt(tmp_path):
    class_folders(images := tmp_path / "images")
    before = load(images)[0].pixels("train", [0])[0]
    for path in fact_store(Framing(8)).folder.parent.glob("[pf]*/*.values.npy"):
        path.write_bytes(path.read_bytes()[:200])
    dataset, _, decoded = load(images)
    assert decoded == 20 and np.array_equal(dataset.train.inputs[0], before)


def test_an_array_larger_than_memory_opens(tmp_path):
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (2**19, 2**20))
    assert map_array(tmp_path / "sparse.npy")[-1, -1] == 0


@pytest.mark.parametrize("ratio", [0.6, 0.9, 1])
def test_a_planted_ratio_thins_training_and_leaves_the_test_set(tmp_path, ratio):
    path = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=0.5))
    whole, planted = load(path)[0], load(path, planted_ratio=ratio)[0]
    assert planted.inventory["names"]["test"] == whole.inventory["names"]["test"]
    assert sorted(planted.info["usual_bias"]) == [0, 1]
    labels, conflicting = planted.labels("train"), planted.conflicting(planted.labels("train"), planted.bias("train"))
    for label in range(2):
        assert conflicting[labels == label].float().mean() == pytest.approx(1 - ratio, abs=0.01)


def test_planting_shares_the_values_out_and_keeps_a_shortcut_that_is_there():
    def values(counts):
        labels, bias = np.repeat(np.indices(np.shape(counts)).reshape(2, -1), np.ravel(counts), axis=1)
        return planted_values(labels, bias, *np.shape(counts)).tolist()

    assert values([[90, 10], [80, 20], [10, 90]]) == [0, 0, 1]
    assert values([[90, 10], [60, 40]]) == [0, 1]
    assert sorted(Counter(values([[9, 5, 5]] * 4)).values()) == [1, 1, 2]


def test_planting_needs_bias_values(tmp_path):
    class_folders(tmp_path / "images")
    with pytest.raises(InputError, match="needs a bias value"):
        load(tmp_path / "images", planted_ratio=0.9)


def test_pacs_takes_the_style_as_the_bias_value(tmp_path):
    for at, style in enumerate(("photo", "sketch")):
        class_folders(tmp_path / "pacs/kfold" / style, first_seed=100 * at)
    info = load("pacs", root=str(tmp_path))[0].info
    assert (info["classes"], info["bias_values"]) == (["cat", "dog"], ["photo", "sketch"])


def test_large_pictures_keep_no_pixels_until_a_network_trains_on_them(tmp_path):
    class_folders(images := tmp_path / "images")
    dataset, splits, _ = load(images, image_size=64)
    name = dataset.inventory["names"]["train"][1]
    assert np.array_equal(dataset.pixels("train", [1])[1], pictures.load_picture(images / name, pictures.Framing(64)))
    assert not list(tmp_path.glob("cache/pictures/pixels-*"))
    assert np.array_equal(dataset.train.inputs[1], pictures.load_picture(images / name, pictures.Framing(64)))
    save_noise(images / next(name for name in splits if splits[name] == "test"), 777)
    with pytest.raises(InputError, match="has changed or gone since it was read"):
        dataset.unseal_test()
