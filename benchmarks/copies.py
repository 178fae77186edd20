"""How many near copies are found, how many distinct pictures are joined, and how the time grows.

Run it alone: python benchmarks/copies.py DATA_ROOT OUT.csv [recall|frames|distinct|cells|NUMBER]...
Each NUMBER times that many images. Parts that OUT.csv already holds are skipped.
`cells` needs the ELPV solar cells (Buerhop-Lutz, Deitsch et al.) in DATA_ROOT/elpv, with their labels.csv.
Real pictures come from every second file of each set. `--half 0` takes the others, for trying thresholds.
"""

import argparse
import csv
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageFilter, ImageOps

from raydebias.config.sections import DataSpec
from raydebias.images.copies import find_copies
from raydebias.images.decoding.pictures import Framing, Picture
from raydebias.images.decoding.pixels import decoded
from raydebias.images.readers.columns import with_classes
from raydebias.images.table import Images, Item

PHOTOS = ("bar/train/*", "dogs_cats/images/*", "pacs/images/photo/*/*", "scenes/*/*", "leaves/lab/*/*")
LOOK_ALIKES = {"X-rays": "xrays/images/*", "sketches": "pacs/images/sketch/*/*"}
PHOTOS_OF_A_SET = 420
SMALL_PICTURES = 5000
PLANTED = 700  # Real photos, each with a copy, among the images that are timed.
SHOTS = 200
FRAMES = 10
SPEEDS = (0.02, 0.05)
FRAMING = Framing(64)
Rows = Iterator[tuple[str, int, float]]  # A measure, the images that it counts, and its value.


def jpeg(image: Image.Image, quality: int = 90) -> bytes:
    data = io.BytesIO()
    image.save(data, "jpeg", quality=int(quality))
    return data.getvalue()


def resized(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    side = round(max(image.size) * rng.uniform(0.35, 0.9))
    resampling = rng.choice(["BILINEAR", "BICUBIC", "LANCZOS", "NEAREST"])
    return ImageOps.contain(image, (side, side), Image.Resampling[resampling])


def cropped(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Up to a tenth goes from each edge."""
    left, top, right, bottom = rng.uniform(0, 0.1, 4)
    return image.crop((left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height))


EDITS: dict[str, Callable[[Image.Image, np.random.Generator], bytes]] = {
    "resized": lambda image, rng: jpeg(resized(image, rng)),
    "compressed": lambda image, rng: jpeg(image, rng.integers(20, 76)),
    "flipped": lambda image, rng: jpeg(ImageOps.mirror(image) if rng.random() < 0.75 else ImageOps.flip(image)),
    "turned": lambda image, rng: jpeg(image.rotate(rng.choice([90, 270]), expand=True)),
    "blurred": lambda image, rng: jpeg(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2)))),
    "cropped": lambda image, rng: jpeg(cropped(image, rng)),
    "cropped flipped resized and compressed": lambda image, rng: jpeg(
        resized(ImageOps.mirror(cropped(image, rng)), rng), rng.integers(50, 91)
    ),
}


def files(root: Path, pattern: str, half: int) -> list[Path]:
    return sorted(root.glob(pattern))[half::2]


def photos(root: Path, half: int) -> list[Path]:
    rng = np.random.default_rng(half)
    paths: list[Path] = []
    for pattern in PHOTOS:
        paths.extend(rng.permutation(files(root, pattern, half))[:PHOTOS_OF_A_SET])
    return paths


def copies_of(paths: list[Path], seed: int) -> list[bytes]:
    """One of each picture, by the edits in turn."""
    rng = np.random.default_rng(seed)
    edits = list(EDITS.values())
    return [edits[row % len(edits)](Image.open(path).convert("RGB"), rng) for row, path in enumerate(paths)]


def images_of(pictures: list[Picture]) -> Images:
    return decoded(Images([Item(str(row), "") for row in range(len(pictures))], lambda: iter(pictures)), FRAMING)


def sets_of(images: Images, copies: str = "near", labels: np.ndarray | None = None) -> np.ndarray:
    if labels is not None:
        images = with_classes(images.with_column("label", labels.astype(str).tolist()))
    return np.array(find_copies(images, DataSpec(copies=copies))[0])


def joined_share(sets: np.ndarray) -> float:
    _, sizes = np.unique(sets, return_counts=True)
    return sizes[sizes > 1].sum() / len(sets)


def recall(root: Path, half: int) -> Rows:
    kinds = {"photos": photos(root, half)}
    kinds |= {name: files(root, pattern, half)[::3] for name, pattern in LOOK_ALIKES.items()}
    for name, paths in kinds.items():
        labels = np.tile(np.arange(len(paths)) % 2, 2)  # With two classes, look-alikes get the stricter rule.
        originals, copies = sets_of(images_of([*paths, *copies_of(paths, half)]), labels=labels).reshape(2, -1)
        joined = originals == copies
        yield f"share of copies joined: {name}", len(joined), joined.mean()
        if name == "photos":
            for start, edit in enumerate(EDITS):
                part = joined[start :: len(EDITS)]
                yield f"share of copies joined: {edit} photos", len(part), part.mean()


def shot(image: Image.Image, speed: float, rng: np.random.Generator) -> Iterator[bytes]:
    """A made-up video: a camera pans, shakes and adds noise, while a subject crosses the scene.

    `speed` is the share of the side that the subject moves in a frame.
    """
    scene = image.resize((256, 256))
    mover = scene.crop((112, 112, 144, 144))
    for time_step in range(FRAMES):
        left = 8 + 5 * time_step
        top = 32 + rng.integers(-3, 4)
        frame = scene.rotate(rng.normal(0, 0.5), Image.Resampling.BILINEAR).crop((left, top, left + 192, top + 192))
        frame.paste(mover, (70 - left + round(192 * speed * time_step), 132 - top))
        noisy = np.asarray(frame) * rng.uniform(0.95, 1.05) + rng.normal(0, 4, (192, 192, 3))
        yield jpeg(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), 75)


def frames(root: Path, half: int) -> Rows:
    rng = np.random.default_rng(half)
    paths = rng.permutation(photos(root, half))[:SHOTS]
    for speed in SPEEDS:
        pictures: list[Picture] = []
        for path in paths:
            pictures.extend(shot(Image.open(path).convert("RGB"), speed, rng))
        sets = sets_of(images_of(pictures)).reshape(SHOTS, FRAMES)
        joined = sets[:, 1:] == sets[:, :-1]
        yield f"share of frames joined with the one before: a subject moves {speed:.0%}", joined.size, joined.mean()


def cifar(root: Path) -> list[bytes]:
    table = pq.read_table(next(root.glob("cifar10/train-*.parquet")), columns=["img"])
    return [cell["bytes"] for cell in table["img"].to_pylist()]


def distinct(root: Path, half: int) -> Rows:
    """Exact copies count once. Near copies that a set really holds count against the method."""
    digits = np.fromfile(root / "MNIST/raw/t10k-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 28, 28)
    kinds = {name: files(root, pattern, half) for name, pattern in LOOK_ALIKES.items()}
    kinds["photos"] = photos(root, half)
    kinds["MNIST"] = list(digits[half::2][:SMALL_PICTURES])
    kinds["CIFAR-10"] = cifar(root)[half::2][:SMALL_PICTURES]
    for name, pictures in kinds.items():
        images = images_of(pictures)
        _, first = np.unique(sets_of(images, "exact"), return_index=True)
        yield f"share joined with another: {name}", len(first), joined_share(sets_of(images)[first])


def cells(root: Path, half: int) -> Rows:
    """Ten draws of 400, and then all of them. Each draw is searched again with a copy of every cell."""
    lines = [line.split() for line in (root / "elpv/labels.csv").read_text().splitlines()]
    paths = [root / "elpv" / line[0] for line in lines]
    labels = np.array([float(line[1]) > 0.5 for line in lines], int)
    distinct = []
    joined = []
    for seed in range(10):
        rows = np.random.default_rng([half, seed]).permutation(len(paths))[:400]
        drawn = [paths[row] for row in rows]
        distinct.append(joined_share(sets_of(images_of(drawn), labels=labels[rows])))
        sets = sets_of(images_of([*drawn, *copies_of(drawn, seed)]), labels=np.tile(labels[rows], 2))
        joined.append(np.equal(*sets.reshape(2, -1)).mean())
    yield "share joined with another: solar cells in draws of 400", 4000, float(np.mean(distinct))
    yield "share joined with another: solar cells in the worst draw", 400, max(distinct)
    yield (
        "share joined with another: all solar cells",
        len(paths),
        joined_share(sets_of(images_of(paths), labels=labels)),
    )
    yield "share of copies joined: solar cells", 4000, float(np.mean(joined))


def timing(root: Path, half: int, count: int) -> Rows:
    """Mosaics of four CIFAR-10 pictures stand in for distinct photos. They are small, so they decode quickly."""
    rng = np.random.default_rng(0)
    paths = list(rng.permutation(photos(root, half))[: min(PLANTED, count // 10)])
    pictures = [*paths, *copies_of(paths, half)]
    tiles = np.array([np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in cifar(root)[:count]])
    while len(pictures) < count:
        mosaic = tiles[rng.integers(len(tiles), size=(2, 2))].swapaxes(1, 2).reshape(64, 64, 3)
        pictures.append(jpeg(Image.fromarray(mosaic)))
    clocks = {"seconds": time.perf_counter, "CPU seconds": time.process_time}
    started = [clock() for clock in clocks.values()]
    images = images_of(pictures)
    read = [clock() for clock in clocks.values()]
    sets = sets_of(images)
    ended = [clock() for clock in clocks.values()]
    for at, name in enumerate(clocks):
        yield f"{name} to read", count, read[at] - started[at]
        yield f"{name} to find copies", count, ended[at] - read[at]
    originals, copies = sets[: 2 * len(paths)].reshape(2, -1)
    yield "share of copies joined: photos", len(paths), np.mean(originals == copies)
    yield "share joined with another: mosaics", count - 2 * len(paths), joined_share(sets[2 * len(paths) :])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=["recall", "frames", "distinct", "cells", "20000", "200000"])
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    arguments = parser.parse_args()
    if not arguments.out.exists():
        arguments.out.write_text("part,measure,images,value\n")
    done = {row["part"] for row in csv.DictReader(arguments.out.read_text().splitlines())}
    measures = {"recall": recall, "frames": frames, "distinct": distinct, "cells": cells}
    for part in arguments.parts:
        if part in done:
            continue
        with tempfile.TemporaryDirectory() as cache:
            os.environ["RAYDEBIAS_CACHE"] = cache
            if part.isdigit():
                rows = timing(arguments.root, arguments.half, int(part))
            else:
                rows = measures[part](arguments.root, arguments.half)
            lines = "".join(f"{part},{measure},{images},{value:.4g}\n" for measure, images, value in rows)
        print(lines, end="", flush=True)
        with arguments.out.open("a") as file:
            file.write(lines)


if __name__ == "__main__":
    main()
