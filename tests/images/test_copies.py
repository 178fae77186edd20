import collections
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from sklearn.datasets import load_digits, load_sample_images

from raydebias.config.sections import DataSpec
from raydebias.images import copies as neighbours
from raydebias.images.copies import find_copies
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import decoded
from raydebias.images.preparing import prepare
from raydebias.images.readers.columns import with_classes
from raydebias.images.table import Images, Item
from tests.helpers import cli, shapes


def jpeg(image, quality=90):
    image.save(data := io.BytesIO(), "jpeg", quality=quality)
    return data.getvalue()


def cropped(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def blotches(seed, cells=10, side=128):
    """A picture with about a photo's detail, which no other seed gives."""
    coarse = np.random.default_rng(seed).integers(0, 255, (cells, cells, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


EDITS = {
    "resized": lambda image: jpeg(image.resize((image.width // 2, image.height // 2))),
    "squashed": lambda image: jpeg(image.resize((100, 70))),
    "compressed": lambda image: jpeg(image, 25),
    "mirrored": lambda image: jpeg(ImageOps.mirror(image)),
    "upside down": lambda image: jpeg(ImageOps.flip(image)),
    "turned left": lambda image: jpeg(image.rotate(90, expand=True)),
    "turned right and cropped": lambda image: jpeg(cropped(image, 0.05, 0, 0, 0.05).rotate(270, expand=True)),
    "blurred": lambda image: jpeg(image.filter(ImageFilter.GaussianBlur(2))),
    "cropped all round": lambda image: jpeg(cropped(image, 0.08, 0.08, 0.08, 0.08)),
    "cropped off centre": lambda image: jpeg(cropped(image, 0.1, 0, 0, 0.1)),
    "all at once": lambda image: jpeg(ImageOps.mirror(cropped(image, 0.02, 0.07, 0.08, 0)).resize((90, 90)), 60),
}


Copies = collections.namedtuple("Copies", ["names", "notes"])


def copies_of(pictures, framing=Framing(64), labels=None, **spec):  # noqa: B008
    labels = list(map(str, labels or [0] * len(pictures)))
    images = Images([Item(str(row), label) for row, label in enumerate(labels)], lambda: iter(pictures))
    return Copies(*find_copies(decoded(with_classes(images), framing), DataSpec(**spec)))


def sets_of(*arguments, **spec):
    return copies_of(*arguments, **spec).names


def joined_share(pictures):
    _, sizes = np.unique(sets_of(pictures), return_counts=True)
    return sizes[sizes > 1].sum() / len(pictures)


@pytest.fixture(scope="module")
def photos():
    """Twelve parts of two photos, which do not overlap."""
    images = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    return [image.crop((x, y, x + 200, y + 160)) for image in images for x in (10, 220, 430) for y in (100, 265)]


@pytest.mark.parametrize("edit", EDITS)
def test_each_kind_of_copy_joins_its_original_and_no_other(photos, edit):
    names = sets_of([*map(jpeg, photos), *map(EDITS[edit], photos)])
    assert len(set(names)) == len(photos)
    assert names[: len(photos)] == names[len(photos) :]


@pytest.mark.parametrize("framing", [Framing(8), Framing(16), Framing(32), Framing(168), Framing(64, (0.5, "bicubic"))])
def test_the_sets_do_not_depend_on_how_the_model_sees_the_pictures(photos, framing):
    pictures = [*map(jpeg, photos), *map(EDITS["all at once"], photos)]
    names = sets_of(pictures, framing)
    assert len(set(names)) == len(photos)
    assert names[: len(photos)] == names[len(photos) :]


def test_exact_joins_only_the_same_pixels():
    image = blotches(0)
    image.save(png := io.BytesIO(), "png")
    first, same, near = sets_of([np.asarray(image), png.getvalue(), jpeg(image)], copies="exact")
    assert first == same != near


def test_a_forest_finds_copies_in_any_order_of_the_listing(monkeypatch):
    monkeypatch.setattr(neighbours, "_LEAF", 40)
    originals = [blotches(seed) for seed in range(150)]
    pictures = [*map(jpeg, originals), *map(EDITS["all at once"], originals)]
    names = sets_of(pictures)
    assert sum(names[row] == names[row + 150] for row in range(150)) >= 146
    assert len(set(names[:150])) == 150
    order = np.random.default_rng(0).permutation(len(pictures))
    assert sets_of([pictures[row] for row in order]) == [names[row] for row in order]


def test_many_close_copies_do_not_hide_the_cropped_ones():
    originals = [blotches(seed) for seed in range(4)]
    versions = [version for image in originals for version in (image, cropped(image, 0.1, 0.1, 0, 0))]
    names = sets_of([jpeg(version, quality) for version in versions for quality in range(70, 82)])
    assert [len(set(names[start : start + 24])) for start in range(0, 96, 24)] == [1] * 4
    assert len(set(names)) == 4


def frames(seed, count):
    """A camera pans over a scene in which something moves."""
    scene = blotches(seed, cells=24, side=300)
    rng = np.random.default_rng(seed)
    for time in range(count):
        frame = scene.crop((2 * time, time, 2 * time + 128, time + 128))
        ImageDraw.Draw(frame).ellipse((20 + time, 60, 40 + time, 80), fill="white")
        yield jpeg(Image.fromarray((frame + rng.normal(0, 3, (128, 128, 3))).clip(0, 255).astype(np.uint8)))


def test_each_video_is_one_set():
    names = sets_of([frame for seed in range(4) for frame in frames(seed, 25)])
    assert [len(set(names[start : start + 25])) for start in range(0, 100, 25)] == [1] * 4
    assert len(set(names)) == 4


def test_a_video_that_is_a_whole_class_is_cut_into_stretches_with_a_note():
    others = [frame for seed in (1, 2, 3) for frame in frames(seed, 25)]
    names, notes = copies_of([*frames(0, 80), *others], labels=[0] * 80 + [1] * 75)
    assert 10 <= len(set(names[:80])) <= 40
    assert len(set(names[80:])) == 3
    assert "(80 images in all)" in notes[0]


def test_a_fixed_camera_does_not_make_all_the_data_one_set():
    rng = np.random.default_rng(0)
    scene = np.asarray(blotches(0))
    shots = [(scene + rng.normal(0, 4, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(100)]
    _, sizes = np.unique(sets_of(shots), return_counts=True)
    assert sizes.max() <= 10
    assert len(sizes) >= 50


def on_one_scene(seed):
    scene = blotches(1000)
    x, y = np.random.default_rng(seed).integers(30, 50, 2).tolist()
    scene.paste(blotches(seed, cells=4, side=44), (x, y))
    return jpeg(scene)


def nearly_blank(seed):
    """A faint band and a bright mark, as a 12-bit scan of low contrast has."""
    levels = np.random.default_rng(seed).normal(62, 0.75, (24, 24))
    levels[10:14] += 5
    levels[0, :4] = 255
    return levels.astype(np.uint8)


def test_pictures_that_only_look_alike_stay_apart(tmp_path):
    assert joined_share([on_one_scene(seed) for seed in range(100)]) <= 0.02
    assert joined_share([nearly_blank(seed) for seed in range(60)]) == 0
    assert joined_share([np.full((40, 40), level, np.uint8) for level in range(30)]) == 0
    assert joined_share(list((load_digits().images[:600] * 15).astype(np.uint8))) == 0
    assert joined_share([tmp_path / row["path"] for row in shapes(tmp_path, each=60, tested=0)]) == 0


def part(seed):
    """Of one make, with its own shading, and in every second one a scratch."""
    rng = np.random.default_rng(seed)
    image = blotches(1000, cells=12).convert("L")
    if seed % 2:
        x, y = rng.integers(20, 90, 2).tolist()
        ImageDraw.Draw(image).line((x, y, x + 15, y + 20), fill="black")
    shading = np.asarray(blotches(seed, cells=5).convert("L")) / 12
    return Image.fromarray((0.8 * np.asarray(image) + shading).astype(np.uint8))


def test_parts_of_one_make_stay_apart_and_their_copies_do_not():
    parts = [part(seed) for seed in range(100)]
    copies = [jpeg(ImageOps.mirror(image), 70) for image in parts[:20]]
    names = sets_of([*map(jpeg, parts), *copies], labels=[0, 1] * 60)
    assert len(set(names[:100])) == 100 and names[100:] == names[:20]


def test_data_of_one_picture_is_one_set():
    picture = jpeg(blotches(0))
    first, second = sets_of([picture, picture])
    assert first == second


def test_resized_copies_share_a_split_and_are_listed(tmp_path):
    for number in range(40):
        folder = tmp_path / "data" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        image = blotches(number, cells=6, side=96)
        image.save(folder / f"{number}.jpg", quality=95)
        image.save(folder / f"{number}-worse.jpg", quality=70)
        image.resize((64, 64)).save(folder / f"{number}-smaller.jpg")
    found = prepare(DataSpec(source=str(tmp_path / "data"), image_size=16)).duplicates
    assert [len(copies) for copies in found] == [3] * 40
    assert all(len({copy.split for copy in copies}) == 1 for copies in found)
    settings = ("--set=data.image_size=16", "--set=proxy.epochs=1")
    printed = cli("audit", "--data", tmp_path / "data", "--out", tmp_path / "out", *settings).stdout
    first = " = ".join(f"{copy.name} ({copy.split})" for copy in found[0])
    for text in (printed, (tmp_path / "out/audit.html").read_text(encoding="utf-8")):
        assert "Sets of duplicates: 40" in text
        assert first in text


def test_near_copies_with_two_labels_are_kept_and_named(tmp_path):
    for number in range(40):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        blotches(number).save(folder / f"{number}.jpg")
    blotches(0).resize((80, 80)).save(tmp_path / "b/again.jpg")
    dataset = prepare(DataSpec(source=str(tmp_path), image_size=16))
    assert sum(dataset.summary.sizes.values()) == 41
    assert any("two labels" in line and "a/0.jpg = b/again.jpg" in line for line in dataset.warnings())


def test_copies_of_real_photos_are_joined(real_data):
    paths = sorted((real_data / "bar/test").iterdir())[::4]
    originals = [ImageOps.contain(Image.open(path).convert("RGB"), (200, 200)) for path in paths]
    edits = list(EDITS.values())
    names = sets_of([*map(jpeg, originals), *(edits[row % len(edits)](image) for row, image in enumerate(originals))])
    assert np.mean(np.equal(names[: len(paths)], names[len(paths) :])) >= 0.97


@pytest.mark.parametrize("pattern", ["xrays/images/*", "pacs/images/sketch/*/*"])
def test_real_pictures_that_look_alike_stay_apart(real_data, pattern):
    paths = sorted(real_data.glob(pattern))[:600]
    if not paths:
        pytest.skip(f"RAYDEBIAS_DATA has no {pattern}")
    assert joined_share(paths) < 0.01
