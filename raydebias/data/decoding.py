"""Gives each listed picture its key, and decodes those that the store lacks."""

import contextlib
import functools
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from raydebias.data.chunks import Chunk, cut, rows_in_a_chunk
from raydebias.data.listing import Listing
from raydebias.data.picture_store import KEY_TYPE, PictureStore, content_key
from raydebias.data.pictures import Framing, Picture, decode_picture, file_stamp, framed, read_each, read_header
from raydebias.data.signatures import SIGNATURE, SIGNATURE_VERSION, SIGNED_FROM, SMALLEST_SIGNED, signature
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter
from raydebias.store import cache
from raydebias.store.cache_limit import limit_bytes

# Decoded pixels are kept, so that no later step decodes again, while they fit in this share of the cache's limit
# and of the free disk. Past it, they are kept only for a network that trains on them.
PIXEL_SHARE = 0.25
THUMBNAIL_SIDE = 32  # Pictures up to this side always keep their pixels.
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
class _Part:
    rows: list[int]  # In the listing.
    pictures: list[Picture]


@dataclass(frozen=True)
class _Inspected:
    """What a part's readable rows gave, and the faults of its other rows."""

    rows: list[int]
    facts: np.ndarray
    signatures: np.ndarray
    pixels: np.ndarray | None
    faults: dict[int, str]


def fact_store(framing: Framing) -> PictureStore:
    return PictureStore("facts", *framing.key, FACTS.names)


def signature_store(framing: Framing) -> PictureStore:
    return PictureStore("signatures", *framing.key, SIGNATURE.descr, SIGNATURE_VERSION)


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
    is_new = [key not in facts or key not in signatures for key in keys]
    count = sum(is_new)
    faults: dict[int, str] = {}
    if count:
        work = functools.partial(_inspect, framing=framing, with_pixels=_has_room(pixels, count, framing.size))
        parts = _parts(listing, is_new, framing, as_bytes=not pool.one_machine)
        meter = Meter("Reading images", count)
        for found in pool.map(work, parts, count * SECONDS_FOR_A_PICTURE):
            read_keys = [keys[row] for row in found.rows]
            if found.pixels is not None:
                pixels.add(read_keys, found.pixels)
            signatures.add(read_keys, found.signatures)
            facts.add(read_keys, found.facts)
            faults |= found.faults
            meter.add(len(found.rows) + len(found.faults))
    return Decoded(np.array(keys, KEY_TYPE), dict(sorted(faults.items())), facts)


def _has_room(store: PictureStore, count: int, side: int) -> bool:
    """For the pixels of `count` more pictures."""
    if side <= THUMBNAIL_SIDE:
        return True
    each = 3 * side**2
    within_limit = (len(store) + count) * each <= PIXEL_SHARE * limit_bytes()
    return within_limit and count * each <= PIXEL_SHARE * shutil.disk_usage(cache.cache_root()).free


def _parts(listing: Listing, wanted: Sequence[bool], framing: Framing, as_bytes: bool) -> Iterator[_Part]:
    rows = itertools.compress(itertools.count(), wanted)
    pictures = itertools.compress(listing.pictures(), wanted)
    for part in cut(pictures, rows_in_a_chunk(framing.size), as_bytes):
        yield _Part(list(itertools.islice(rows, len(part))), part)


def inspect_pictures(listing: Listing, framing: Framing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that can be read, the digests of their pixels, and their signatures. Nothing is stored."""
    count = len(listing.items)
    rows = []
    digests = []
    signatures = []
    meter = Meter("Reading images", count, quiet_seconds=1)
    for part in _parts(listing, [True] * count, framing, as_bytes=False):
        found = _inspect(part, Hardware(), framing, with_pixels=False)
        rows += found.rows
        digests.append(found.facts["pixels"])
        signatures.append(found.signatures)
        meter.add(len(part.rows))
    return np.array(rows, np.intp), np.concatenate(digests), np.concatenate(signatures)


def _inspect(part: _Part, hardware: Hardware, framing: Framing, with_pixels: bool) -> _Inspected:
    count = len(part.rows)
    pixels = np.zeros((count, 3, framing.size, framing.size), np.uint8)
    facts = np.zeros(count, FACTS)
    signatures = np.zeros(count, SIGNATURE)

    def read(at: int) -> None:
        picture = part.pictures[at]
        image = decode_picture(picture, framing)
        pixels[at] = framed(image, framing)
        width, height, file_format, camera = read_header(picture)
        facts[at] = (content_key(pixels[at]), pixels[at].max(), width, height, file_format, camera)
        longer_side = max(width, height)
        if longer_side < SMALLEST_SIGNED:
            return
        if framing.crop or framing.size < min(longer_side, SIGNED_FROM):
            signatures[at] = signature(_pixels_to_sign(picture, image, longer_side, framing))
        else:
            signatures[at] = signature(pixels[at])

    failed = read_each(part.pictures, read, hardware.threads)
    good = [at for at in range(count) if at not in failed]
    return _Inspected(
        rows=[part.rows[at] for at in good],
        facts=facts[good],
        signatures=signatures[good],
        pixels=pixels[good] if with_pixels else None,
        faults={part.rows[at]: fault for at, fault in failed.items()},
    )


def _pixels_to_sign(picture: Picture, image: Image.Image, longer_side: int, framing: Framing) -> np.ndarray:
    """For a picture whose own pixels are cropped, or too few. `image` is the picture as it was decoded for them."""
    whole = framing._replace(size=SIGNED_FROM, crop=None)
    was_reduced = max(image.size) < longer_side
    if was_reduced and min(image.size) < SIGNED_FROM:  # A JPEG that is read for a side under 32.
        image = decode_picture(picture, whole)
    return framed(image, whole)


def store_pixels(chunks: Iterable[Chunk], count: int, store: PictureStore, pool: Pool) -> None:
    meter = Meter("Reading images for training", count, quiet_seconds=1)
    for keys, pixels in pool.map(_decode, chunks, count * SECONDS_FOR_A_PICTURE):
        store.add(keys, pixels)
        meter.add(len(keys))


def _decode(chunk: Chunk, hardware: Hardware) -> tuple[list[bytes], np.ndarray]:
    return chunk.keys, chunk.pixels(hardware.threads)


def picture_keys(listing: Listing) -> list[bytes]:
    """A key is a digest of the picture's file. It is remembered while the file stays untouched."""
    memory = PictureStore("keys")
    keys: list[bytes] = []
    remembered = {}  # Stamps by row. Their keys are fetched together, at the end.
    learnt = {}  # Keys by stamp.
    meter = Meter("Looking for new images", len(listing.items), quiet_seconds=1)
    for row, picture in enumerate(listing.pictures()):
        if isinstance(picture, np.ndarray):
            key = content_key(str(picture.shape).encode() + picture.tobytes())
        elif isinstance(picture, bytes):
            key = content_key(picture)
        else:
            stamp = stamp_key(picture)
            if stamp in memory:
                remembered[row] = stamp
                key = b""
            else:
                key = _file_key(picture)
                if key:
                    learnt[stamp] = key
        keys.append(key)
        meter.add(1)
    memory.add(list(learnt), np.array(list(learnt.values()), KEY_TYPE))
    if remembered:
        for row, key in zip(remembered, memory.get(list(remembered.values())).tolist(), strict=True):
            keys[row] = key
    return keys


def stamp_key(path: Path) -> bytes:
    """A name for a file as it is now, found without reading it."""
    return content_key(ascii((str(path), file_stamp(path))).encode())


def _file_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=12)).hexdigest().encode()
    except (OSError, ValueError):  # Decoding names the file and its fault.
        return b""
