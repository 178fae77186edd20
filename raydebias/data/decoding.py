"""Gives each listed picture its key, and decodes those that the store lacks."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raydebias.data.chunks import Chunk, cut, rows_in_a_chunk
from raydebias.data.listing import Listing
from raydebias.data.picture_store import KEY_TYPE, PictureStore, content_key
from raydebias.data.pictures import Framing, file_stamp, read_header
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter

# Pictures up to this side keep their pixels at once. Larger ones do only for a network that trains on them.
THUMBNAIL_SIDE = 32
SECONDS_FOR_A_PICTURE = 2e-3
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


def fact_store(framing: Framing) -> PictureStore:
    return PictureStore("facts", *framing.key, FACTS.names)


def pixel_store(framing: Framing) -> PictureStore:
    return PictureStore("pixels", *framing.key)


def decode_new(listing: Listing, framing: Framing, pool: Pool) -> Decoded:
    pixels, facts, keys = pixel_store(framing), fact_store(framing), _keys(listing)
    new = [key not in facts for key in keys]

    def chunks() -> Iterator[tuple[list[int], Chunk]]:
        waiting, pictures = itertools.compress(itertools.count(), new), itertools.compress(listing.pictures(), new)
        for part in cut(pictures, rows_in_a_chunk(framing.size), not pool.one_machine) if any(new) else ():
            rows = list(itertools.islice(waiting, len(part)))
            yield rows, Chunk([keys[row] for row in rows], part, framing)

    faults: dict[int, str] = {}
    meter = Meter("Reading images", sum(new))
    for names, found, thumbnails, failed in pool.map(_inspect, chunks(), sum(new) * SECONDS_FOR_A_PICTURE):
        faults |= failed
        if thumbnails is not None:
            pixels.add(names, thumbnails)
        facts.add(names, found)
        meter.add(len(names) + len(failed))
    return Decoded(np.array(keys, KEY_TYPE), dict(sorted(faults.items())), facts)


def _inspect(
    numbered: tuple[list[int], Chunk], hardware: Hardware
) -> tuple[list[bytes], np.ndarray, np.ndarray | None, dict[int, str]]:
    """The readable pictures' keys, facts and thumbnails, and the faults of the other rows."""
    rows, chunk = numbered
    pixels, failed = chunk.decode(hardware.threads)
    read = [at for at in range(len(rows)) if at not in failed]
    found = [(content_key(pixels[at]), pixels[at].max(), *read_header(chunk.pictures[at])) for at in read]
    thumbnails = pixels[read] if chunk.framing.size <= THUMBNAIL_SIDE else None
    faults = {rows[at]: fault for at, fault in failed.items()}
    return [chunk.keys[at] for at in read], np.array(found, FACTS), thumbnails, faults


def store_pixels(chunks: Iterable[Chunk], count: int, store: PictureStore, pool: Pool) -> None:
    meter = Meter("Reading images for training", count, quiet_seconds=1)
    for keys, pixels in pool.map(_decode, chunks, count * SECONDS_FOR_A_PICTURE):
        store.add(keys, pixels)
        meter.add(len(keys))


def _decode(chunk: Chunk, hardware: Hardware) -> tuple[list[bytes], np.ndarray]:
    return chunk.keys, chunk.pixels(hardware.threads)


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
