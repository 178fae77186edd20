"""Gives each listed picture its key, and decodes those that the store lacks."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raydebias.data.listing import Listing
from raydebias.data.picture_store import KEY_TYPE, PictureStore, content_key, pixel_store
from raydebias.data.pictures import Picture, decode_into, file_stamp, read_header
from raydebias.progress import Meter

SHARD_BYTES, SHARD_ROWS = 2**25, 1024
# The digest of a picture's pixels, which copies share; their highest value; and what its file's header says.
FACTS = np.dtype(
    {
        "names": ["pixels", "brightest", "width", "height", "format", "camera"],
        "formats": [KEY_TYPE, "u1", "u4", "u4", "U16", "U48"],
    }
)


@dataclass(frozen=True)
class Decoded:
    keys: np.ndarray  # For each row of the listing.
    faults: dict[int, str]  # The rows that cannot be read.
    facts: PictureStore


def fact_store(size: int) -> PictureStore:
    return PictureStore("facts", size, FACTS.names)


def decode_new(listing: Listing, size: int) -> Decoded:
    pixels, facts = pixel_store(size), fact_store(size)
    keys = _keys(listing)
    new = [key not in pixels or key not in facts for key in keys]
    waiting: Iterator[tuple[int, Picture]] = itertools.compress(enumerate(listing.pictures()), new)
    faults: dict[int, str] = {}
    meter = Meter("Reading images", sum(new))
    while any(new) and (chunk := list(itertools.islice(waiting, min(SHARD_BYTES // (3 * size**2), SHARD_ROWS)))):
        rows, pictures = zip(*chunk, strict=True)
        decoded = np.empty((len(rows), 3, size, size), np.uint8)
        failed = decode_into(decoded, pictures)
        faults |= {rows[at]: fault for at, fault in failed.items()}
        decoded = np.delete(decoded, list(failed), axis=0)
        names = [keys[row] for row in rows if row not in faults]
        pixels.add(names, decoded)
        headers = (read_header(picture) for at, picture in enumerate(pictures) if at not in failed)
        found = [(content_key(image), image.max(), *header) for image, header in zip(decoded, headers, strict=True)]
        facts.add(names, np.array(found, FACTS))
        meter.add(len(rows))
    return Decoded(np.array(keys, KEY_TYPE), faults, facts)


def _keys(listing: Listing) -> list[bytes]:
    """A key is a digest of the picture's file. It is remembered while the file stays untouched."""
    memory, learnt = PictureStore("keys"), {}
    keys: list[bytes] = []
    remembered = {}
    meter = Meter("Looking for new images", len(listing.items), quiet_seconds=1)
    for row, picture in enumerate(listing.pictures()):
        if isinstance(picture, np.ndarray):
            key = content_key(str(picture.shape).encode() + picture.tobytes())
        elif isinstance(picture, bytes):
            key = content_key(picture)
        elif (stamp := content_key(ascii((str(picture), file_stamp(picture))).encode())) in memory:
            key, remembered[row] = b"", stamp
        elif key := _file_key(picture):
            learnt[stamp] = key
        keys.append(key)
        meter.add(1)
    memory.add(list(learnt), np.array(list(learnt.values()), KEY_TYPE))
    if remembered:
        for row, key in zip(remembered, memory.get(list(remembered.values())).tolist(), strict=True):
            keys[row] = key
    return keys


def _file_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=12)).hexdigest().encode()
    except (OSError, ValueError):  # Decoding names the file and its fault.
        return b""
