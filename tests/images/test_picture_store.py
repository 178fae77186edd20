"""Each picture is decoded once, and its split is its own."""

import contextlib
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile

import raydebias
from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.dataset import map_array
from raydebias.images.decoding import pictures
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import fact_store, pixel_store, pixels_of, signature_store
from raydebias.images.preparing import prepare
from raydebias.images.splits import planted_values
from tests.helpers import class_folders, cli, names_by_split, pixels_dataset, save_noise, shapes, unseen, write_rows


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))


@contextlib.contextmanager
def counted_decodes():
    """How often Pillow decodes each file, whoever asks it to."""
    decodes = []
    decode = ImageFile.ImageFile.load

    def counting(image):
        if image.tile:  # Empty once it is decoded.
            decodes.append(getattr(image.fp, "name", ""))
        return decode(image)

    with mock.patch.object(ImageFile.ImageFile, "load", counting):
        yield decodes


def load(path, **settings):
    """The dataset, each image's split, and how many images were decoded for it."""
    with counted_decodes() as decodes:
        dataset = prepare(DataSpec(source=str(path), **settings))
    splits = {name: split for split, names in names_by_split(dataset).items() for name in names}
    return dataset, splits, len(decodes)


def photos(folder):
    names = [folder / f"{'ab'[number % 2]}/{number}.jpg" for number in range(24)]
    for seed, name in enumerate(names):
        pixels = save_noise(name, seed).transpose(1, 2, 0)
        Image.fromarray(pixels).resize((300, 200), Image.Resampling.BICUBIC).save(name)
    return sorted(map(str, names))


@pytest.mark.parametrize(("backbone", "side"), [("tiny_vit", 64), ("mlp", 32)])
@pytest.mark.slow
def test_an_audit_and_then_a_search_decode_each_photo_once(tmp_path, request, backbone, side):
    names = photos(tmp_path / "images")
    if backbone == "tiny_vit":
        backbone = request.getfixturevalue("tiny_vit")
    common = ["--data", tmp_path / "images", "--set", f"model.backbone={backbone}", "--set", f"data.image_size={side}"]
    short = ["--set", "search.trials=1", "--set", "search.final_seeds=1", "--set", "train.epochs=1"]
    with counted_decodes() as decodes:
        audit = cli("audit", *common, "--out", tmp_path / "audit")
        search = cli("tune", "--space", "own_images", *common, *short, "--out", tmp_path / "search")
    assert (audit.exit_code, search.exit_code) == (0, 0), audit.output + search.output
    assert sorted(decodes) == names


@pytest.mark.parametrize("model", ["ours", "a function", "a table"])
@pytest.mark.slow
def test_an_evaluation_decodes_each_photo_once(tmp_path, model):
    names = photos(tmp_path / "images")
    options = {}
    if model == "ours":
        class_folders(tmp_path / "other", "ab", first_seed=500)
        small_mlp = {"train.epochs": 1, "data.image_size": 32, "model.backbone": "mlp"}
        output = raydebias.train("erm", data=tmp_path / "other", overrides=small_mlp, out=tmp_path / "out")
        model = f"{output.path}/{output.results[0]['model']}"
    elif model == "a table":
        model = write_rows(tmp_path / "said.csv", [{"path": name, "prediction": "a"} for name in names])
    else:
        model, options = lambda images: images.mean(dim=(2, 3))[:, :2], {"classes": "a,b", "image_size": 40}
        options["scale"] = "0..1"
    with counted_decodes() as decodes:
        card = raydebias.evaluate(model, tmp_path / "images", out=tmp_path / "evaluated", **options)
    assert card["images"] == 24 and card["mistakes"] and sorted(decodes) == names


def test_a_crop_and_its_whole_pictures_signature_come_from_one_decode(tmp_path):
    names = photos(tmp_path / "images")
    spec = DataSpec(source=str(tmp_path / "images"), image_size=64)
    with counted_decodes() as decodes:
        cropped = prepare(spec, crop=(0.5, "bicubic"))
    assert sorted(decodes) == names
    keys = cropped.images.of_split("train").keys
    ours, whole = (
        signature_store(each.images.framing).get(keys)["grey"].astype(int) for each in (cropped, prepare(spec))
    )
    assert np.abs(ours - whole).max() <= 2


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
    assert set(splits.values()) == {"train", "val", "test"} and set(
        dataset.images.of_split("train").labels.tolist()
    ) == {0, 1}


def test_an_edited_file_is_read_again(tmp_path):
    class_folders(images := tmp_path / "images")
    load(images)
    pixels = save_noise(images / "cat/0.png", 99)
    dataset, _, decoded = load(images)
    row = dataset.images.names.index("cat/0.png")
    assert decoded == 1 and np.array_equal(pixels_of(dataset.images, [row])[0], pixels)


def test_a_truncated_store_is_rebuilt(tmp_path):
    class_folders(images := tmp_path / "images")
    before = pixels_of(load(images)[0].pooled, [0])[0]
    for path in fact_store(Framing(8)).folder.parent.glob("[pf]*/*.values.npy"):
        path.write_bytes(path.read_bytes()[:200])
    dataset, _, decoded = load(images)
    assert decoded == 20 and np.array_equal(pixels_dataset(dataset).inputs[0], before)


def test_an_array_larger_than_memory_opens(tmp_path):
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (2**19, 2**20))
    assert map_array(tmp_path / "sparse.npy")[-1, -1] == 0


@pytest.mark.parametrize("ratio", [0.6, 0.9, 1])
def test_a_planted_ratio_thins_training_and_leaves_the_test_set(tmp_path, ratio):
    path = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=0.5))
    whole, planted = load(path)[0], load(path, planted_ratio=ratio)[0]
    assert names_by_split(planted)["test"] == names_by_split(whole)["test"]
    assert sorted(planted.summary.usual_bias) == [0, 1]
    labels, bias = pixels_dataset(planted).train.labels, pixels_dataset(planted).train.bias
    true_conflicts = pixels_dataset(planted).true_conflicts(labels, bias)
    for label in range(2):
        assert true_conflicts[labels == label].float().mean() == pytest.approx(1 - ratio, abs=0.01)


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
    info = load("pacs", root=str(tmp_path))[0].summary.as_dict()
    assert (info["classes"], info["bias_values"]) == (["cat", "dog"], ["photo", "sketch"])


def test_kept_pixels_stay_within_their_share_of_the_cache_over_several_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE_GB", "0.0015")  # A quarter of it holds 30 of these pictures.
    for first_seed in (0, 100):
        class_folders(tmp_path / str(first_seed), first_seed=first_seed)
        load(tmp_path / str(first_seed), image_size=64)
    assert len(pixel_store(Framing(64))) == 20


@pytest.mark.parametrize("short_of", ["cache", "disk"])
def test_without_room_no_pixels_are_kept_until_a_network_trains_on_them(tmp_path, monkeypatch, short_of):
    if short_of == "cache":
        monkeypatch.setenv("RAYDEBIAS_CACHE_GB", "0.0005")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=500_000))
    class_folders(images := tmp_path / "images")
    dataset, splits, _ = load(images, image_size=64)
    name = names_by_split(dataset)["train"][1]
    assert np.array_equal(pixels_of(dataset.pooled, [1])[0], pictures.load_picture(images / name, pictures.Framing(64)))
    assert not list(tmp_path.glob("cache/pictures/pixels-*"))
    assert np.array_equal(pixels_dataset(dataset).inputs[1], pictures.load_picture(images / name, pictures.Framing(64)))
    save_noise(images / next(name for name in splits if splits[name] == "test"), 777)
    with pytest.raises(InputError, match="has changed or gone since it was read"):
        unseen(dataset)
