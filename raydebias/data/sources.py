"""From a data section to its prepared dataset, built once and then found in the cache."""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.data.dataset import Dataset, DatasetWriter
from raydebias.errors import InputError
from raydebias.store import cache

CACHE_KIND = "data"
# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 3


def _recipe(spec: DataSpec) -> tuple[Callable[[DataSpec, DatasetWriter], None], Sequence[Path], Any]:
    """How to build the dataset, and the files and other facts on which it depends.

    The imports are local because workers only open what the driver has built.
    """
    from raydebias.data import colored

    if spec.source in GENERATED and spec.planted_ratio is not None:
        raise InputError(f"data.planted_ratio is for real images. {spec.source} takes data.bias_ratio.")
    if spec.source in GENERATED and spec.corrections:
        raise InputError(f"data.corrections is for your own images, and {spec.source} is generated.")
    if spec.source == "colored-digits":
        return colored.build_digits, [], None
    if spec.source == "colored-mnist":
        return colored.build_mnist, colored.mnist_files(spec), None
    if spec.source == "corrupted-cifar10":
        from raydebias.data import cifar

        return cifar.build_cifar, cifar.cifar_files(spec), None
    from raydebias.data.own import build_own
    from raydebias.data.readers.choose import list_data

    listing = list_data(spec)
    return (
        functools.partial(build_own, listing),
        listing.files,
        (listing.items, listing.metrics, listing.extra_columns, listing.corrections, listing.notes),
    )


def prepare(spec: DataSpec) -> Dataset:
    from raydebias.data.pictures import file_stamp

    build, files, facts = _recipe(spec)
    settings = spec.model_dump(exclude={"root", "skip_unreadable", "corrections"})
    key = cache.digest(RECIPE_VERSION, settings, facts, [file_stamp(path) for path in files])
    return stored(key, lambda folder: build(spec, DatasetWriter(folder)))


def stored(key: str, build: Callable[[Path], None]) -> Dataset:
    """The cache's dataset of this name, built where it is missing or damaged."""
    if (found := cached(key)).folder.is_dir() and not found.is_whole():
        shutil.rmtree(found.folder, ignore_errors=True)
    return Dataset(cache.entry(CACHE_KIND, key, build))


def cached(key: str) -> Dataset:
    """A dataset that is already in this machine's cache, by its folder's name."""
    return Dataset(cache.cache_root() / CACHE_KIND / key)
