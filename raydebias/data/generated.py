"""The benchmarks whose bias is generated. Each is drawn once, and then found in the cache."""

from pathlib import Path

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.colored import COLOURS, DIGITS, draw_digits, draw_mnist, mnist_files
from raydebias.data.download import Benchmark
from raydebias.data.listing import SPLITS, Images, Item
from raydebias.data.picture_store import content_key, stored_arrays
from raydebias.data.pictures import Framing, file_stamp
from raydebias.data.prepared import Data, fingerprint_of, summary_of
from raydebias.data.sampling import noisy_labels
from raydebias.errors import InputError
from raydebias.store import cache

# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 11
_ARRAYS = [f"{split}-{name}" for split in SPLITS for name in ("inputs", "labels", "bias", "units", "keys")]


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
    from raydebias.data import cifar  # matplotlib and torchvision take a second to import.

    return Benchmark(cifar.draw_cifar, cifar.CLASSES, list(cifar.SETS[spec.corruptions]), cifar.cifar_files(spec))
