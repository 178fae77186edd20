"""The benchmarks whose bias is generated, and the coloured digits among them. Each is drawn once, and then cached."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.data import Data, fingerprint_of, summary_of
from raydebias.images.decoding.pictures import Framing, file_stamp
from raydebias.images.decoding.store import content_key, stored_arrays
from raydebias.images.splits import generated_bias, limited_rows, noisy_labels, split_rng
from raydebias.images.table import SPLITS, Images, Item
from raydebias.progress import log
from raydebias.store import cache

# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 11
_ARRAYS = [f"{split}-{name}" for split in SPLITS for name in ("inputs", "labels", "bias", "units", "keys")]
# The benchmark's colours (Nam et al., 2020), for classes 0 to 9.
COLOURS = {
    "orange": (0.984, 0.313, 0.169),
    "yellow": (0.990, 0.916, 0.352),
    "mauve": (0.673, 0.461, 0.580),
    "sage": (0.783, 0.832, 0.601),
    "cyan": (0.088, 0.778, 0.982),
    "mint": (0.321, 0.961, 0.446),
    "blue": (0.025, 0.236, 0.759),
    "purple": (0.555, 0.102, 0.762),
    "olive": (0.208, 0.393, 0.019),
    "red": (0.834, 0.202, 0.267),
}
DIGITS = [str(digit) for digit in range(10)]
COLOUR_NOISE = 0.005
COPIES = 20
MNIST_FILES = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]

Grey = dict[str, tuple[np.ndarray, np.ndarray]]  # For each split, uint8 images (N, H, W) and labels.


class Drawn(NamedTuple):
    """One split."""

    pixels: np.ndarray
    labels: np.ndarray
    bias: np.ndarray
    units: np.ndarray | None = None  # Where several rows are drawn from one picture.


class Benchmark(NamedTuple):
    draw: Callable[[DataSpec], Iterator[tuple[str, Drawn]]]
    classes: list[str]
    bias_values: list[str]  # The first is the usual one of the first class, and so on.
    files: list[Path]  # From which it is drawn.


def download(dataset: str, root: Path, advice: str) -> None:
    """`advice` tells the user where to put the files if this fails."""
    from torchvision import datasets

    log.info("Downloading %s to %s", dataset, root)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            getattr(datasets, dataset)(root, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"{dataset} could not be downloaded. {advice}, or set data.root to where they are.") from error


def generated(spec: DataSpec) -> Data:
    benchmark = _benchmark(spec)

    def build(folder: Path) -> None:
        arrays = {}
        stated: dict[str, np.ndarray] = {}
        for split, drawn in benchmark.draw(spec):
            labels = noisy_labels(spec, split, drawn.labels, len(benchmark.classes)).astype(np.int64)
            stated |= {f"{split}-inputs": drawn.pixels, f"{split}-labels": labels, f"{split}-bias": drawn.bias}
            # Without units of its own, each image is one.
            alone = np.arange(len(labels)) * len(SPLITS) + SPLITS.index(split)
            arrays[f"{split}-units"] = alone if drawn.units is None else drawn.units
            arrays[f"{split}-keys"] = np.array(list(map(content_key, drawn.pixels)))
        arrays["fingerprint"] = np.array([fingerprint_of(benchmark.classes, benchmark.bias_values, stated)])
        for name, array in (arrays | stated).items():
            np.save(folder / f"{name}.npy", array)

    key = cache.digest(RECIPE_VERSION, spec.model_dump(exclude={"root"}), list(map(file_stamp, benchmark.files)))
    folder = stored_arrays(key, [*_ARRAYS, "fingerprint"], build)
    train, val, test = (_read(folder, split, benchmark) for split in SPLITS)
    images = train + val + test
    usual = list(range(len(benchmark.classes)))
    return Data(images, summary_of(images, usual, np.load(folder / "fingerprint.npy").item()))


def _read(folder: Path, split: str, benchmark: Benchmark) -> Images:
    classes = benchmark.classes
    values = benchmark.bias_values
    columns = [np.load(folder / f"{split}-{name}.npy").tolist() for name in ("labels", "bias", "units", "keys")]
    items = []
    for row, (label, bias, unit, key) in enumerate(zip(*columns, strict=True)):
        items.append(Item(f"{split} image {row}", classes[label], split, values[bias], key=key, unit=unit))
    pictures = np.asarray(np.load(folder / f"{split}-inputs.npy", mmap_mode="r")).transpose(0, 2, 3, 1)
    framing = Framing(pictures.shape[1])
    return Images(items, lambda: iter(pictures), generated=True, framing=framing, classes=classes, bias_values=values)


def _benchmark(spec: DataSpec) -> Benchmark:
    if spec.planted_ratio is not None:
        raise InputError(f"data.planted_ratio is for real images. {spec.source} takes data.bias_ratio.")
    asked = {"corrections": spec.corrections, "target_images": spec.target_images, "resize": spec.resize == "crop"}
    for key, value in asked.items():
        if value:
            raise InputError(f"data.{key} is for your own images, and {spec.source} is generated.")
    if spec.source == "colored-digits":
        return Benchmark(draw_digits, DIGITS, list(COLOURS), [])
    if spec.source == "colored-mnist":
        return Benchmark(draw_mnist, DIGITS, list(COLOURS), mnist_files(spec))
    from raydebias.images.generated import cifar

    return Benchmark(cifar.draw_cifar, cifar.CLASSES, list(cifar.SETS[spec.corruptions]), cifar.cifar_files(spec))


def draw_digits(spec: DataSpec) -> Iterator[tuple[str, Drawn]]:
    grey, units = _grey_digits(DataSpec(seed=spec.seed, max_images=spec.max_images))
    for split, (images, labels) in grey.items():
        yield split, _coloured(spec, split, images, labels)._replace(units=units[split])


@functools.lru_cache(1)  # Every bias ratio colours the same drawings.
def _grey_digits(spec: DataSpec) -> tuple[Grey, dict[str, np.ndarray]]:
    """Also which handwritten digit each row is drawn from."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    # Split before copying, so that no handwritten digit stands on both sides.
    parts = np.split(np.random.default_rng(spec.seed).permutation(len(labels)), [1150, 1450])
    grey = {}
    units = {}
    for split, part in zip(SPLITS, parts, strict=True):
        rows = np.tile(part, COPIES)
        rows = rows[limited_rows(spec, split, len(rows))]
        drawn = _redraw(images[rows].reshape(-1, 1, 8, 8) / 16, split_rng(spec, split, 3))
        grey[split] = drawn, labels[rows]
        units[split] = rows
    return grey, units


def _redraw(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each digit at 16×16 with a small random turn, scale and shift."""
    count = len(images)
    angle = rng.uniform(-0.2, 0.2, count)
    scale = rng.uniform(1.0, 1.2, count)
    shift = rng.uniform(-0.1, 0.1, (2, count))
    cos = scale * np.cos(angle)
    sin = scale * np.sin(angle)
    affine = torch.from_numpy(np.stack([cos, -sin, shift[0], sin, cos, shift[1]], axis=1)).view(-1, 2, 3)
    grid = F.affine_grid(affine, [count, 1, 16, 16], align_corners=False)
    drawn = F.grid_sample(torch.from_numpy(images), grid, align_corners=False)
    return (drawn[:, 0] * 255).round().to(torch.uint8).numpy()


def mnist_files(spec: DataSpec) -> list[Path]:
    """MNIST's four files, downloaded first where they are missing."""
    files = [spec.folder / "MNIST" / "raw" / name for name in MNIST_FILES]
    if not all(path.exists() for path in files):
        download("MNIST", spec.folder, f"Put {', '.join(MNIST_FILES)} (unpacked) in {files[0].parent}")
    return files


def draw_mnist(spec: DataSpec) -> Iterator[tuple[str, Drawn]]:
    train = _read_mnist(spec, train=True)
    test = _read_mnist(spec, train=False)
    train_rows, val_rows = np.split(np.random.default_rng(spec.seed).permutation(60_000), [55_000])
    parts = {"train": (train, train_rows), "val": (train, val_rows), "test": (test, np.arange(10_000))}
    for split, ((images, labels), rows) in parts.items():
        kept = rows[limited_rows(spec, split, len(rows))]
        yield split, _coloured(spec, split, images[kept], labels[kept])


def _read_mnist(spec: DataSpec, train: bool) -> tuple[np.ndarray, np.ndarray]:
    from torchvision.datasets import MNIST

    damaged = InputError(
        f"A file in {spec.folder / 'MNIST' / 'raw'} is damaged or still packed. "
        "Replace the files, or delete them to download them."
    )
    try:
        found = MNIST(spec.folder, train=train)
    except (AssertionError, RuntimeError, TypeError, ValueError, KeyError) as error:  # It asserts what a header says.
        raise damaged from error
    count = 60_000 if train else 10_000
    if found.data.shape != (count, 28, 28) or found.targets.shape != (count,):
        raise damaged
    return found.data.numpy(), found.targets.numpy()


def _coloured(spec: DataSpec, split: str, images: np.ndarray, labels: np.ndarray) -> Drawn:
    bias = generated_bias(spec, split, labels, 10)
    noise = split_rng(spec, split, 4).normal(0, COLOUR_NOISE, (len(labels), 3))
    colours = (np.array(list(COLOURS.values()))[bias] + noise).clip(0, 1).astype(np.float32)[:, :, None, None]
    pixels = np.empty((len(labels), 3, *images.shape[1:]), np.uint8)
    for start in range(0, len(labels), 1024):
        rows = slice(start, start + 1024)
        pixels[rows] = np.rint(images[rows, None] * colours[rows])
    return Drawn(pixels, labels, bias)
