"""Arrays that the cache keeps, for each picture and for whole tables, and the chunks in which they are made."""

import contextlib
import hashlib
import io
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raydebias.errors import InputError
from raydebias.images.decoding.pictures import Framing, Picture, decode_into
from raydebias.store import cache
from raydebias.store.folder import write_whole

KIND = "pictures"
ARRAYS = "data"
KEY_TYPE = "S24"
DECODING_VERSION = 2  # Raise this whenever a file would give other pixels.
# A chunk is what an interruption can lose. Its files and its pixels each take about this much at most.
MOST_BYTES = 2**24
MOST_ROWS = 1024


def content_key(data: Any) -> bytes:
    return hashlib.blake2b(data, digest_size=12).hexdigest().encode()


class PictureStore:
    """One array for each key, in shards that are only ever added. `about` is all that the arrays depend on."""

    def __init__(self, name: str, *about: Any) -> None:
        self.folder = cache.cache_root() / KIND / f"{name}-{cache.digest(about, DECODING_VERSION)}"
        cache.mark_used(self.folder)
        self._places: dict[bytes, tuple[str, int]] = {}
        for path in sorted(self.folder.glob("*.keys.npy")):
            shard = path.name.partition(".")[0]
            try:
                keys = np.load(path)
                self._values(shard)
            except (OSError, ValueError, EOFError):  # A damaged shard's pictures count as new.
                continue
            self._note(shard, keys.tolist())

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        if not len(keys):
            return
        shard = uuid.uuid4().hex
        # The keys come last, so that a shard is whole once it can be found.
        for name, array in (("values", values), ("keys", np.array(keys, KEY_TYPE))):
            data = io.BytesIO()
            np.save(data, array)
            with cache.naming_the_cache():
                write_whole(self.folder / f"{shard}.{name}.npy", data.getvalue())
        self._note(shard, keys)

    def get(self, keys: Sequence[bytes], out: np.ndarray | None = None) -> np.ndarray:
        """The arrays of one or more keys, stacked."""
        wanted = defaultdict(list)
        for position, key in enumerate(keys):
            if key not in self._places:
                raise FileNotFoundError(f"Part of the cache is gone: {self.folder}")
            shard, row = self._places[key]
            wanted[shard].append((position, row))
        for shard, pairs in wanted.items():
            values = self._values(shard)
            if out is None:
                out = np.empty((len(keys), *values.shape[1:]), values.dtype)
            positions, rows = np.array(pairs).T
            out[positions] = values[rows]
        assert out is not None
        return out

    def _values(self, shard: str) -> np.ndarray:
        return np.load(self.folder / f"{shard}.values.npy", mmap_mode="r")

    def _note(self, shard: str, keys: Sequence[bytes]) -> None:
        self._places |= {key: (shard, row) for row, key in enumerate(keys)}


def stored_arrays(key: str, names: Sequence[str], build: Callable[[Path], object]) -> Path:
    """The cache's folder of these .npy files, built where one is missing or was cut short."""
    folder = arrays_folder(key)
    if folder.is_dir() and not all(_maps(folder / f"{name}.npy") for name in names):
        shutil.rmtree(folder, ignore_errors=True)
    return cache.entry(ARRAYS, key, build)


def arrays_folder(key: str) -> Path:
    return cache.cache_root() / ARRAYS / key


def _maps(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def allocate(path: Path, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        # Writing a sparse mapping on a full disk kills the process; this raises an OSError instead.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


@dataclass(frozen=True)
class Chunk:
    keys: list[bytes]
    pictures: Sequence[Picture] | np.ndarray  # Or their pixels, already decoded.
    framing: Framing
    digests: Sequence[bytes] = ()  # Of the pixels, as they were first decoded.
    zoom: int = 1  # The pixels are wanted at this many times the side.

    def pixels(self, threads: int | None = None) -> np.ndarray:
        """Of pictures that were read before. The cache must not hold a newer picture under an older one's key."""
        if isinstance(self.pictures, np.ndarray):
            return self.pictures
        pixels = np.zeros((len(self.keys), 3, self.framing.size, self.framing.size), np.uint8)
        decode_into(pixels, self.pictures, self.framing, threads)
        for picture, image, digest in zip(self.pictures, pixels, self.digests, strict=False):
            if content_key(image) != digest:
                name = picture if isinstance(picture, Path) else "An image"
                raise InputError(f"{name} has changed or gone since it was read. Run the command again.")
        if self.zoom > 1:
            side = self.zoom * self.framing.size
            pixels = np.zeros((len(self.keys), 3, side, side), np.uint8)
            decode_into(pixels, self.pictures, self.framing._replace(size=side), threads)
        return pixels


def rows_in_a_chunk(side: int) -> int:
    return max(min(MOST_BYTES // (3 * side**2), MOST_ROWS), 1)


def cut(pictures: Iterable[Picture], rows: int, as_bytes: bool) -> Iterator[list[Picture]]:
    """`as_bytes` reads the files, for workers that cannot see them."""
    part: list[Picture] = []
    size = 0
    for picture in pictures:
        if as_bytes and isinstance(picture, Path):
            with contextlib.suppress(OSError, ValueError):  # Decoding names the file's fault.
                picture = picture.read_bytes()
        part.append(picture)
        size += _bytes_in_memory(picture)
        if len(part) == rows or size > MOST_BYTES:
            yield part
            part = []
            size = 0
    if part:
        yield part


def _bytes_in_memory(picture: Picture) -> int:
    if isinstance(picture, Path):
        return 0
    return len(picture) if isinstance(picture, bytes) else picture.nbytes
