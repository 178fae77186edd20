"""Writes large tasks for photos.py: small grey pictures in ten classes, with a tag whose place follows the class.

Usage: python benchmarks/tagged.py DATA_ROOT OUT

DATA_ROOT holds MNIST/raw/ and cifar10/. Each draw is OUT/<name>-tag-<draw>/labels.csv.
The draws differ in which training images contradict the tag, and share their other pictures.
"""

import csv
import io
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image
from torchvision.datasets import MNIST

SIDE = 32
TAG = 5
# Top left corners, around the edge.
PLACES = [(0, 0), (0, 9), (0, 18), (0, 27), (13, 27), (27, 27), (27, 18), (27, 9), (27, 0), (13, 0)]
SIZES = {"train": 20_000, "test": 2_000}
RATIO = 0.99
DRAWS = 4

Pictures = tuple[list[np.ndarray], list[int]]


def mnist(root: Path, split: str) -> Pictures:
    digits = MNIST(root, train=split == "train")
    pictures = [np.pad(digit, 2) for digit in digits.data[: SIZES[split]].numpy()]
    return pictures, digits.targets[: SIZES[split]].tolist()


def cifar(root: Path, split: str) -> Pictures:
    (file,) = (root / "cifar10").glob(f"{split}*.parquet")
    table = pyarrow.parquet.read_table(file).slice(0, SIZES[split])
    pictures = [np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("L")) for cell in table["img"].to_pylist()]
    return pictures, table["label"].to_pylist()


def tag_places(labels: list[int], split: str, draw: int) -> np.ndarray:
    classes = np.array(labels)
    if split == "test":
        # Each class takes every place in turn.
        return classes.argsort(kind="stable").argsort() % len(PLACES)
    rng = np.random.default_rng(draw)
    others = (classes + rng.integers(1, len(PLACES), len(classes))) % len(PLACES)
    return np.where(rng.random(len(classes)) < RATIO, classes, others)


def save_tagged(picture: np.ndarray, place: int, path: Path) -> None:
    top, left = PLACES[place]
    tagged = picture.copy()
    tagged[top : top + TAG, left : left + TAG] = 255
    Image.fromarray(tagged).save(path)


def write_draws(name: str, splits: dict[str, Pictures], out: Path) -> None:
    (out / f"{name}-pictures").mkdir(parents=True, exist_ok=True)
    for draw in range(DRAWS):
        folder = out / f"{name}-tag-{draw}"
        folder.mkdir(exist_ok=True)
        rows: list[list] = [["path", "label", "split", "bias"]]
        for split, (pictures, labels) in splits.items():
            for number, place in enumerate(tag_places(labels, split, draw)):
                path = f"../{name}-pictures/{split}-{number}-{place}.png"
                if not (folder / path).exists():
                    save_tagged(pictures[number], place, folder / path)
                rows.append([path, labels[number], split, f"place{place}"])
        with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:3])
    for read in (mnist, cifar):
        write_draws(read.__name__, {split: read(root, split) for split in SIZES}, out)
