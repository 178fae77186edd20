"""From a data section to its prepared dataset, built once and then found in the cache."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raydebias.data.dataset import Dataset, DatasetWriter
from raydebias.spec.sections import DataSpec
from raydebias.store import cache

CACHE_KIND = "data"
# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 1


def _recipe(spec: DataSpec) -> tuple[Callable[[DataSpec, DatasetWriter], None], Sequence[Path], Any]:
    """How to build the dataset, and the files and other facts on which it depends.

    The imports are local because workers only open what the driver has built.
    """
    from raydebias.data import colored

    if spec.source == "colored-digits":
        return colored.build_digits, [], None
    if spec.source == "colored-mnist":
        return colored.build_mnist, colored.mnist_files(spec), None
    if spec.source == "corrupted-cifar10":
        from raydebias.data import cifar

        return cifar.build_cifar, cifar.cifar_files(spec), None
    from raydebias.data.discovery import list_data
    from raydebias.data.own import build_own

    listing = list_data(spec)
    return functools.partial(build_own, listing), listing.files, listing.items


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except (OSError, ValueError):  # Decoding names the file and its fault.
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def prepare(spec: DataSpec) -> Dataset:
    build, files, facts = _recipe(spec)
    settings = spec.model_dump(exclude={"root", "skip_unreadable"})
    key = cache.digest(RECIPE_VERSION, settings, facts, [_stamp(path) for path in files])
    return Dataset(cache.entry(CACHE_KIND, key, lambda folder: build(spec, DatasetWriter(folder))))


def cached(key: str) -> Dataset:
    """A dataset that is already in this machine's cache, by its folder's name."""
    return Dataset(cache.cache_root() / CACHE_KIND / key)
