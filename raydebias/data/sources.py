"""From a data section to its prepared dataset, built once and then found in the cache."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from raydebias.data import colored
from raydebias.data.dataset import Dataset, DatasetWriter
from raydebias.spec.sections import DataSpec
from raydebias.store import cache

CACHE_KIND = "data"
# Raise this whenever the same settings and files would give other arrays.
RECIPE_VERSION = 1


@dataclass(frozen=True)
class Source:
    files: Callable[[DataSpec], Iterable[Path]]  # A change to any of these rebuilds the dataset.
    build: Callable[[DataSpec, DatasetWriter], None]


SOURCES = {
    "colored-digits": Source(lambda spec: [], colored.build_digits),
    "colored-mnist": Source(colored.mnist_files, colored.build_mnist),
}


def prepare(spec: DataSpec) -> Dataset:
    source = SOURCES[spec.source]
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in source.files(spec)]
    key = cache.digest(RECIPE_VERSION, spec.model_dump(exclude={"root"}), stamps)
    return Dataset(cache.entry(CACHE_KIND, key, lambda folder: source.build(spec, DatasetWriter(folder))))


def cached(key: str) -> Dataset:
    """A dataset that is already in this machine's cache, by its folder's name."""
    return Dataset(cache.cache_root() / CACHE_KIND / key)
