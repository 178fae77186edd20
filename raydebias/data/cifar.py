"""corrupted-cifar10: photographs whose kind of corruption gives their class away."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.corruptions import SETS, corrupt
from raydebias.data.download import Drawn, download
from raydebias.data.pictures import Framing, decode_into
from raydebias.data.readers.parquet import list_parquet
from raydebias.data.sampling import generated_bias, limited_rows, split_rng
from raydebias.errors import InputError
from raydebias.progress import Progress, advance

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
VALIDATION_SHARE = 0.1
CHUNK = 500


def cifar_files(spec: DataSpec) -> list[Path]:
    """Parquet files under cifar10/, or else torchvision's copy, downloaded first where it is missing."""
    parquet = sorted((spec.folder / "cifar10").rglob("[!.]*.parquet"))
    if parquet:
        return parquet
    batches = spec.folder / "cifar-10-batches-py"
    if not (batches / "test_batch").exists():
        download("CIFAR10", spec.folder, f"Put {batches.name}/, or Parquet files under cifar10/, in {spec.folder}")
    return sorted(batches.iterdir())


def _read(spec: DataSpec, split: str) -> tuple[np.ndarray, np.ndarray]:
    files = cifar_files(spec)
    if files[0].suffix != ".parquet":
        from torchvision.datasets import CIFAR10

        found = CIFAR10(spec.folder, train=split == "train")
        return found.data.transpose(0, 3, 1, 2), np.array(found.targets)
    listing = list_parquet([path for path in files if path.name.startswith(split)], spec.folder / "cifar10", spec)
    if not listing.items or {item.label for item in listing.items} - set(CLASSES):
        raise InputError(f"{spec.folder}/cifar10 needs {split}-*.parquet with CIFAR-10's images and class names.")
    images = np.empty((len(listing.items), 3, 32, 32), np.uint8)
    faults = decode_into(images, list(listing.pictures()), Framing(images.shape[-1]))
    if faults:
        raise InputError(f"{len(faults)} images under {spec.folder}/cifar10 are damaged.")
    return images, np.array([CLASSES.index(item.label) for item in listing.items])


def draw_cifar(spec: DataSpec) -> Iterator[tuple[str, Drawn]]:
    train = _read(spec, "train")
    test = _read(spec, "test")
    order = np.random.default_rng(spec.seed).permutation(len(train[1]))
    train_rows, val_rows = np.split(order, [round(len(order) * (1 - VALIDATION_SHARE))])
    parts = {"train": (train, train_rows), "val": (train, val_rows), "test": (test, np.arange(len(test[1])))}
    corruptions = SETS[spec.corruptions]
    for split, ((images, labels), all_rows) in parts.items():
        rows = all_rows[limited_rows(spec, split, len(all_rows))]
        bias = generated_bias(spec, split, labels[rows], 10)
        rng = split_rng(spec, split, 4)
        corrupted = np.empty((len(rows), *images.shape[1:]), np.uint8)
        for value, corruption in enumerate(corruptions.values()):
            chosen = np.flatnonzero(bias == value)
            for start in range(0, len(chosen), CHUNK):
                part = chosen[start : start + CHUNK]
                corrupted[part] = corrupt(images[rows[part]], corruption, rng)
            advance(Progress(f"Corrupting the {split} images", value + 1, 10))
        yield split, Drawn(corrupted, labels[rows], bias)
