"""From a data section to its prepared dataset, built once and then found in the cache."""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.data.dataset import Dataset
from raydebias.data.pictures import Crop, file_stamp
from raydebias.data.stored_data import StoredData
from raydebias.data.writer import DatasetWriter
from raydebias.errors import InputError
from raydebias.pool import Pool
from raydebias.store import cache

CACHE_KIND = "data"
# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 10


def prepare(
    spec: DataSpec, pool: Pool | None = None, crop: Crop | None = None, began_on: StoredData | None = None
) -> Dataset:
    """`crop` is the backbone's, where `data.resize` asks for it. Imports are local, since workers prepare nothing."""
    if spec.source in GENERATED:
        generate, files = _generator(spec)
        return stored(_key(spec, None, files), lambda folder: generate(spec, DatasetWriter(folder)))
    from raydebias.data.own import build_own
    from raydebias.data.readers.choose import list_data

    listing = list_data(spec, resumed=began_on is not None)
    facts = (listing.items, listing.metrics, listing.extra_columns, listing.corrections, listing.notes, crop)
    key = _key(spec, (*facts, listing.left_out, listing.uncorrected), listing.files)
    if began_on and not _is_cached(key, began_on.summary.fingerprint):
        key = cache.digest(key, began_on.summary.fingerprint, began_on.rows is None)
    build = functools.partial(build_own, listing, crop, began_on, pool or Pool(), spec)
    return Dataset(stored(key, lambda folder: build(DatasetWriter(folder))).folder, listing.pictures)


def _key(spec: DataSpec, facts: object, files: Sequence[Path]) -> str:
    settings = spec.model_dump(exclude={"root", "skip_unreadable", "corrections", "patch_kinds", "target_images"})
    return cache.digest(RECIPE_VERSION, settings, facts, [file_stamp(path) for path in files])


def _is_cached(key: str, fingerprint: str) -> bool:
    found = cached(key)
    return found.folder.is_dir() and found.is_whole() and found.fingerprint == fingerprint


def _generator(spec: DataSpec) -> tuple[Callable[[DataSpec, DatasetWriter], None], Sequence[Path]]:
    """How to build a benchmark, and the files on which it depends."""
    from raydebias.data import colored

    if spec.planted_ratio is not None:
        raise InputError(f"data.planted_ratio is for real images. {spec.source} takes data.bias_ratio.")
    asked = {"corrections": spec.corrections, "target_images": spec.target_images, "resize": spec.resize == "crop"}
    for key, value in asked.items():
        if value:
            raise InputError(f"data.{key} is for your own images, and {spec.source} is generated.")
    if spec.source == "colored-digits":
        return colored.build_digits, []
    if spec.source == "colored-mnist":
        return colored.build_mnist, colored.mnist_files(spec)
    from raydebias.data import cifar

    return cifar.build_cifar, cifar.cifar_files(spec)


def stored(key: str, build: Callable[[Path], None]) -> Dataset:
    """The cache's dataset of this name, built where it is missing or damaged."""
    found = cached(key)
    if found.folder.is_dir() and not found.is_whole():
        shutil.rmtree(found.folder, ignore_errors=True)
    return Dataset(cache.entry(CACHE_KIND, key, build))


def cached(key: str) -> Dataset:
    """A dataset that is already in this machine's cache, by its folder's name."""
    return Dataset(cache.cache_root() / CACHE_KIND / key)
