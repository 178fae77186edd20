"""Pictures in chunks that any process can decode."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raydebias.data.picture_store import content_key
from raydebias.data.pictures import Framing, Picture, decode_into
from raydebias.errors import InputError

# A chunk is what an interruption can lose. Its files and its pixels each take about this much at most.
MOST_BYTES = 2**24
MOST_ROWS = 1024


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
