"""Gives each listed picture its key, and decodes those that the store lacks."""

import contextlib
import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raydebias.data.chunks import Chunk, cut, rows_in_a_chunk
from raydebias.data.listing import Listing
from raydebias.data.picture_store import KEY_TYPE, PictureStore, content_key
from raydebias.data.pictures import Framing, decode_into, file_stamp, read_header
from raydebias.data.signatures import SIGNATURE, SIGNED_FROM, SMALLEST_SIGNED, signature
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter
from raydebias.store import cache

# Pictures up to this side keep their pixels at once. Larger ones do only for a network that trains on them.
THUMBNAIL_SIDE = 32
SECONDS_FOR_A_PICTURE = 2e-3
# The digest of a picture's pixels, which exact copies share; their highest value; and what its file's header says.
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


@dataclass(frozen=True)
class _Inspected:
    """What a chunk's readable pictures gave, and the faults of its other rows."""

    keys: list[bytes]
    facts: np.ndarray
    signatures: np.ndarray
    thumbnails: np.ndarray | None
    faults: dict[int, str]


def fact_store(framing: Framing) -> PictureStore:
    return PictureStore("facts", *framing.key, FACTS.names)


def signature_store(framing: Framing) -> PictureStore:
    return PictureStore("signatures", *framing.key, SIGNATURE.descr)


@contextlib.contextmanager
def mapped_signatures(keys: list[bytes], framing: Framing) -> Iterator[np.ndarray]:
    """In a file, since a million of them take a gigabyte."""
    store = signature_store(framing)
    with cache.naming_the_cache(), tempfile.TemporaryFile(dir=cache.cache_root()) as file:
        for start in range(0, len(keys), 2**16):
            file.write(store.get(keys[start : start + 2**16]).tobytes())
        file.flush()
        yield np.asarray(np.memmap(file, SIGNATURE, "r"))


def pixel_store(framing: Framing) -> PictureStore:
    return PictureStore("pixels", *framing.key)


def decode_new(listing: Listing, framing: Framing, pool: Pool) -> Decoded:
    pixels = pixel_store(framing)
    facts = fact_store(framing)
    signatures = signature_store(framing)
    keys = picture_keys(listing)
    new = [key not in facts or key not in signatures for key in keys]

    def chunks() -> Iterator[tuple[list[int], Chunk]]:
        waiting, pictures = itertools.compress(itertools.count(), new), itertools.compress(listing.pictures(), new)
        for part in cut(pictures, rows_in_a_chunk(framing.size), not pool.one_machine) if any(new) else ():
            rows = list(itertools.islice(waiting, len(part)))
            yield rows, Chunk([keys[row] for row in rows], part, framing)

    faults: dict[int, str] = {}
    meter = Meter("Reading images", sum(new))
    for found in pool.map(_inspect, chunks(), sum(new) * SECONDS_FOR_A_PICTURE):
        faults |= found.faults
        if found.thumbnails is not None:
            pixels.add(found.keys, found.thumbnails)
        signatures.add(found.keys, found.signatures)
        facts.add(found.keys, found.facts)
        meter.add(len(found.keys) + len(found.faults))
    return Decoded(np.array(keys, KEY_TYPE), dict(sorted(faults.items())), facts)


def inspect_pictures(listing: Listing, framing: Framing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that can be read, the digests of their pixels, and their signatures. Nothing is stored."""
    count = len(listing.items)
    readable = np.ones(count, bool)
    digests = []
    signatures = []
    meter = Meter("Reading images", count, quiet_seconds=1)
    waiting = itertools.count()
    for part in cut(listing.pictures(), rows_in_a_chunk(framing.size), as_bytes=False):
        rows = list(itertools.islice(waiting, len(part)))
        found = _inspect((rows, Chunk([b""] * len(part), part, framing)), Hardware())
        readable[list(found.faults)] = False
        digests.append(found.facts["pixels"])
        signatures.append(found.signatures)
        meter.add(len(part))
    return np.flatnonzero(readable), np.concatenate(digests), np.concatenate(signatures)


def _inspect(numbered: tuple[list[int], Chunk], hardware: Hardware) -> _Inspected:
    rows, chunk = numbered
    pixels, failed = chunk.decode(hardware.threads)
    read = [at for at in range(len(rows)) if at not in failed]
    found = [(content_key(pixels[at]), pixels[at].max(), *read_header(chunk.pictures[at])) for at in read]
    facts = np.array(found, FACTS)
    return _Inspected(
        keys=[chunk.keys[at] for at in read],
        facts=facts,
        signatures=_signatures(chunk, pixels, read, facts, hardware),
        thumbnails=pixels[read] if chunk.framing.size <= THUMBNAIL_SIDE else None,
        faults={rows[at]: fault for at, fault in failed.items()},
    )


def _signatures(chunk: Chunk, pixels: np.ndarray, read: list[int], facts: np.ndarray, hardware: Hardware) -> np.ndarray:
    """Of the rows that were `read`. Pixels that are cropped or much smaller than their file are decoded again."""
    images = [pixels[at] for at in read]
    sides = np.maximum(facts["width"], facts["height"])
    too_small = chunk.framing.size < np.minimum(sides, SIGNED_FROM)
    lacking = np.flatnonzero(too_small | bool(chunk.framing.crop))
    again = np.zeros((len(lacking), 3, SIGNED_FROM, SIGNED_FROM), np.uint8)
    uncropped = chunk.framing._replace(size=SIGNED_FROM, crop=None)
    decode_into(again, [chunk.pictures[read[at]] for at in lacking], uncropped, hardware.threads)
    for at, image in zip(lacking, again, strict=True):
        images[at] = image
    signatures = np.array([signature(image) for image in images], SIGNATURE)
    signatures[sides < SMALLEST_SIGNED] = 0
    return signatures


def store_pixels(chunks: Iterable[Chunk], count: int, store: PictureStore, pool: Pool) -> None:
    meter = Meter("Reading images for training", count, quiet_seconds=1)
    for keys, pixels in pool.map(_decode, chunks, count * SECONDS_FOR_A_PICTURE):
        store.add(keys, pixels)
        meter.add(len(keys))


def _decode(chunk: Chunk, hardware: Hardware) -> tuple[list[bytes], np.ndarray]:
    return chunk.keys, chunk.pixels(hardware.threads)


def picture_keys(listing: Listing) -> list[bytes]:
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
