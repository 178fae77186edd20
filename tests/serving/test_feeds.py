"""No model is scored on a feed that has not been checked."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import raydebias
from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.evaluating.feeds import better_order, check_feed
from raydebias.evaluating.models import open_model
from raydebias.images.table import Images, Item
from raydebias.serving.runnable import SCALES
from tests.images.test_deep_pictures import scan

FRUIT = {"lemon": (200, 190, 50), "lime": (90, 190, 50), "orange": (200, 110, 50), "plum": (110, 60, 140)}
NAMES = list(FRUIT)
COLOURS = np.float32(list(FRUIT.values()))


def nearest_colour(scale):
    """A model that takes this feed."""
    mean, spread = torch.tensor(SCALES[scale].mean), torch.tensor(SCALES[scale].spread)
    centres = (torch.from_numpy(COLOURS) / 255 - mean) / spread
    centres = centres.flip(1) if SCALES[scale].colours == "BGR" else centres
    return lambda images: -torch.cdist(images.mean(dim=(2, 3)), centres).square() / centres.var()


def fruit(count, seed=0, spread=20):
    labels = np.arange(count) % len(NAMES)
    colours = COLOURS[labels] + np.random.default_rng(seed).normal(0, spread, (count, 3))
    return np.tile(colours.clip(0, 255).astype(np.uint8)[:, None, None], (1, 4, 4, 1)), labels


def checked(function, images, labels, classes=NAMES, scale=None):
    """The accuracy that would be reported, and the options that are named."""
    listing = Images([Item("", NAMES[label]) for label in labels], lambda: iter(images), [])
    opened = open_model(function, DataSpec(), "cpu", classes, 4, scale)
    model, misfits = check_feed(opened, listing, np.ones(len(labels), bool))
    answers = model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.argmax(dim=1)
    return np.mean(np.array(classes)[answers] == np.array(NAMES)[labels]), [misfit.option for misfit in misfits]


@settings(max_examples=60)
@given(st.sampled_from(list(SCALES)), st.integers(18, 150), st.integers(5, 30), st.permutations(NAMES), st.booleans())
def test_a_model_gets_its_own_accuracy_or_the_fault_is_named(scale, count, spread, shuffled, is_shuffled):
    images, labels = fruit(count, count, spread)
    true_accuracy, _ = checked(nearest_colour(scale), images, labels, scale=scale)
    try:
        accuracy, options = checked(nearest_colour(scale), images, labels, shuffled if is_shuffled else NAMES)
    except InputError as error:
        assert "Add the --scale" in str(error) and count < 100
        return
    assert accuracy >= true_accuracy - 0.03 or any(option.startswith("--classes") for option in options)


@pytest.mark.parametrize("scale", SCALES)
def test_the_feed_that_is_surely_best_is_used_and_named(tmp_path, scale):
    images, labels = fruit(60, spread=12)
    data = (images, [NAMES[label] for label in labels])
    card = raydebias.evaluate(nearest_colour(scale), data, classes=NAMES, image_size=4, out=tmp_path)
    assert card["accuracy"] == 1 and SCALES[scale].about in card["input"]
    named = [f"fed as with --scale {scale}" in warning for warning in card["statement"]["warnings"]]
    assert named == [True] * (scale != "0..1")


def test_a_given_scale_is_obeyed_and_a_better_one_is_named():
    accuracy, options = checked(nearest_colour("0..255"), *fruit(60), scale="imagenet")
    assert accuracy < 0.5 and options == ["--scale 0..255"]


def test_feeds_that_differ_where_none_is_better_are_refused():
    images, labels = fruit(40)
    with pytest.raises(InputError, match=r"% with --scale imagenet.*Add the --scale"):
        checked(nearest_colour("imagenet"), images, np.random.default_rng(0).permutation(labels))


def test_a_wrong_order_is_named_with_a_wrong_scale_and_on_18_images():
    model, order = nearest_colour("imagenet"), "--classes lemon,lime,orange,plum"
    assert checked(model, *fruit(100), classes=NAMES[::-1])[1] == [order, "--scale imagenet"]
    assert checked(model, *fruit(18, spread=8), classes=NAMES[::-1], scale="imagenet")[1] == [order]
    with pytest.raises(InputError, match=f"Add the --scale.*{order}"):
        checked(model, *fruit(18, spread=8), classes=NAMES[::-1])


def test_no_other_order_is_claimed_from_an_image_or_two_of_each_class():
    answers = np.where(np.arange(96) % 2 == 0, np.arange(96), np.roll(np.arange(96), 2))
    assert better_order(list(map(str, range(100))), answers, np.arange(96))[1] is None


@pytest.mark.parametrize("suffix", ["png", "dcm"])
def test_deep_pictures_reach_another_model_in_the_usual_grey_levels(tmp_path, suffix):
    for number in range(24):
        name, level = (("dark", 1000), ("light", 3000))[number % 2]
        values = (level + np.random.default_rng(number).integers(-1000, 1001, (8, 8))).astype(np.uint16)
        (path := tmp_path / "data" / name / f"{number}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        if suffix == "png":
            Image.fromarray(values).save(path)
        else:
            path.write_bytes(scan(values, bits=16, Modality="CT"))

    def by_brightness(images):
        return (images.mean(dim=(1, 2, 3))[:, None] - 0.5) * torch.tensor([-1, 1])

    card = raydebias.evaluate(by_brightness, tmp_path / "data", classes="dark,light", image_size=8, scale="0..1")
    assert card["accuracy"] == 1 and "0 to 4,095" in " ".join(card["warnings"])


def test_a_feed_that_always_gives_the_commonest_class_never_wins():
    images, labels = fruit(600, spread=45)
    rare = (labels == 0) | ((labels == 1) & (np.arange(600) < 30))

    def model(images):
        lemon, lime = nearest_colour("0..1")(images).T[:2]
        return torch.stack([lemon, lime, *[torch.full_like(lime, -1e9)] * 2], dim=1)

    told, options = checked(model, images[rare], labels[rare], scale="0..1")
    assert told < 0.9 and not options
    with contextlib.suppress(InputError):
        assert checked(model, images[rare], labels[rare])[0] == pytest.approx(told, abs=0.03)
    with pytest.raises(InputError, match="Add the --scale"):
        checked(model, images[labels == 0], labels[labels == 0])


def test_a_model_that_rejects_the_usual_feed_gets_its_own(tmp_path):
    def model(images):
        assert images.max() > 3
        return nearest_colour("0..255")(images)

    images, labels = fruit(60, spread=12)
    assert (
        raydebias.evaluate(model, (images, [NAMES[at] for at in labels]), classes=NAMES, image_size=4)["accuracy"] == 1
    )
