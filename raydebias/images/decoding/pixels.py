"""Gives each image its key, its pixels and the signature by which copies are found. Each is decoded once."""

import contextlib
import functools
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from raydebias.images.decoding.pictures import (
    Framing,
    Picture,
    decode_picture,
    file_stamp,
    framed,
    read_each,
    read_header,
)
from raydebias.images.decoding.store import KEY_TYPE, Chunk, PictureStore, content_key, cut, rows_in_a_chunk
from raydebias.images.table import Images
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter
from raydebias.store import cache
from raydebias.store.cache import limit_bytes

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
SIDE = 32
CHROMA_SIDE = 8
SIGNED_FROM = 2 * SIDE  # Pixels of this side or more give the same signature, to within a grey level or two.
SMALLEST_SIGNED = 16  # Smaller pictures are alike by chance. Their signature is blank, and matches none.
SIGNATURE_VERSION = 2  # Raise this whenever a picture would give another signature.
SIGNATURE = np.dtype([("grey", "u1", (SIDE, SIDE)), ("chroma", "u1", (2, CHROMA_SIDE, CHROMA_SIDE))])


class _Inspected(NamedTuple):
    """What a chunk's readable pictures gave, and the faults of its others."""

    keys: list[bytes]
    facts: np.ndarray
    signatures: np.ndarray
    pixels: np.ndarray | None
    faults: dict[bytes, str]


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


def decoded(images: Images, framing: Framing, pool: Pool | None = None) -> Images:
    """The images that can be read, with their keys. Only those that the cache lacks are decoded."""
    pool = pool or Pool()
    pixels = pixel_store(framing)
    facts = fact_store(framing)
    signatures = signature_store(framing)
    images = replace(keyed(images), framing=framing, generated=False)
    new = images.where([key not in facts or key not in signatures for key in images.keys])
    if not new:
        return images
    work = functools.partial(_inspect, with_pixels=_has_room(pixels, len(new), framing.size))
    meter = Meter("Reading images", len(new))
    faults: dict[bytes, str] = {}
    for found in pool.map(work, _of_files(new, rows_in_a_chunk(framing.size), pool), len(new) * SECONDS_FOR_A_PICTURE):
        if found.pixels is not None:
            pixels.add(found.keys, found.pixels)
        signatures.add(found.keys, found.signatures)
        facts.add(found.keys, found.facts)
        faults |= found.faults
        meter.add(len(found.keys) + len(found.faults))
    return _without_unreadable(images, faults)


def _without_unreadable(images: Images, faults: dict[bytes, str]) -> Images:
    """An image that a label file names by its id is shown with its file's extension."""
    if not faults:
        return images
    file_names = {file.stem: file.name for file in images.files}
    failed = [item for item in images.items if item.key in faults]
    named = [f"{file_names.get(item.name, item.name)}: {faults[item.key]}" for item in failed]
    readable = images.keeping([key not in faults for key in images.keys])
    return replace(readable, unreadable=(*images.unreadable, *named))


def facts_of(images: Images) -> np.ndarray:
    return fact_store(images.framing).get(images.keys)


def typical_side(images: Images) -> float:
    """Of their files."""
    if images.generated:
        return images.framing.size
    facts = facts_of(images)
    return float(np.median(np.sqrt(facts["width"].astype(float) * facts["height"])))


def chunks(images: Images, rows: int | None = None, pool: Pool | None = None, zoom: int = 1) -> Iterator[Chunk]:
    """Of decoded images: as pixels where those are kept, and else as files. A `zoom` multiplies their side."""
    framing = images.framing
    rows = rows or rows_in_a_chunk(framing.size)
    if images.generated:
        for chunk in _of_files(images, rows, Pool()):
            yield replace(chunk, pictures=np.array(chunk.pictures).transpose(0, 3, 1, 2).copy())
        return
    keys = images.keys
    store = pixel_store(framing)
    if zoom == 1 and all(key in store for key in keys):
        for start in range(0, len(keys), rows):
            part = keys[start : start + rows]
            yield Chunk(part, store.get(part), framing)
        return
    facts = fact_store(framing)
    for chunk in _of_files(images, rows, pool or Pool()):
        yield replace(chunk, digests=facts.get(chunk.keys)["pixels"].tolist(), zoom=zoom)


def _of_files(images: Images, rows: int, pool: Pool) -> Iterator[Chunk]:
    keys = iter(images.keys)
    for pictures in cut(images.pictures(), rows, as_bytes=not pool.one_machine):
        yield Chunk(list(itertools.islice(keys, len(pictures))), pictures, images.framing)


def pixels_of(images: Images, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """A few rows' pixels, in the order in which they are given."""
    side = images.framing.size
    rising, places = np.unique(np.asarray(rows, np.intp), return_inverse=True)
    parts = [chunk.pixels() for chunk in chunks(images.of_rows(rising))]
    return np.concatenate([np.empty((0, 3, side, side), np.uint8), *parts])[places]


def pixels_or_black(images: Images, framing: Framing) -> np.ndarray:
    """Of a few images, of which some may be unreadable."""
    images = keyed(images)
    readable = decoded(images, framing)
    pixels = np.zeros((len(images), 3, framing.size, framing.size), np.uint8)
    pixels[np.isin(images.keys, readable.keys)] = pixels_of(readable, range(len(readable)))
    return pixels


def gather_pixels(images: Images, pool: Pool, out: np.ndarray) -> None:
    """For a network that trains on them. They are then kept, whatever room they take."""
    if images.generated:
        np.concatenate([chunk.pixels() for chunk in chunks(images)], out=out)
        return
    store = pixel_store(images.framing)
    new = images.where([key not in store for key in images.keys])
    meter = Meter("Reading images for training", len(new), quiet_seconds=1)
    for keys, pixels in pool.map(_decode, chunks(new, pool=pool), len(new) * SECONDS_FOR_A_PICTURE):
        store.add(keys, pixels)
        meter.add(len(keys))
    store.get(images.keys, out)


def _decode(chunk: Chunk, hardware: Hardware) -> tuple[list[bytes], np.ndarray]:
    return chunk.keys, chunk.pixels(hardware.threads)


def _has_room(store: PictureStore, count: int, side: int) -> bool:
    """For the pixels of `count` more pictures."""
    if side <= THUMBNAIL_SIDE:
        return True
    each = 3 * side**2
    within_limit = (len(store) + count) * each <= PIXEL_SHARE * limit_bytes()
    return within_limit and count * each <= PIXEL_SHARE * shutil.disk_usage(cache.cache_root()).free


def _inspect(chunk: Chunk, hardware: Hardware, with_pixels: bool) -> _Inspected:
    framing = chunk.framing
    pictures = list(chunk.pictures)
    count = len(pictures)
    pixels = np.zeros((count, 3, framing.size, framing.size), np.uint8)
    facts = np.zeros(count, FACTS)
    signatures = np.zeros(count, SIGNATURE)

    def read(at: int) -> None:
        picture = pictures[at]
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

    failed = read_each(pictures, read, hardware.threads)
    good = [at for at in range(count) if at not in failed]
    faults = {chunk.keys[at]: fault for at, fault in failed.items()}
    keys = [chunk.keys[at] for at in good]
    return _Inspected(keys, facts[good], signatures[good], pixels[good] if with_pixels else None, faults)


def _pixels_to_sign(picture: Picture, image: Image.Image, longer_side: int, framing: Framing) -> np.ndarray:
    """For a picture whose own pixels are cropped, or too few. `image` is the picture as it was decoded for them."""
    whole = framing._replace(size=SIGNED_FROM, crop=None)
    was_reduced = max(image.size) < longer_side
    if was_reduced and min(image.size) < SIGNED_FROM:  # A JPEG that is read for a side under 32.
        image = decode_picture(picture, whole)
    return framed(image, whole)


def keyed(images: Images) -> Images:
    return images if all(images.keys) else images.with_column("key", _picture_keys(images))


def _picture_keys(images: Images) -> list[bytes]:
    """A key is a digest of the picture's file. It is remembered while the file stays untouched."""
    memory = PictureStore("keys")
    keys: list[bytes] = []
    remembered = {}  # Stamps by row. Their keys are fetched together, at the end.
    learnt = {}  # Keys by stamp.
    meter = Meter("Looking for new images", len(images.items), quiet_seconds=1)
    for row, picture in enumerate(images.pictures()):
        if isinstance(picture, np.ndarray):
            key = content_key(str(picture.shape).encode() + picture.tobytes())
        elif isinstance(picture, bytes):
            key = content_key(picture)
        else:
            stamp = stamp_key(picture)
            if stamp in memory:
                remembered[row] = stamp
                key = stamp
            else:
                key = _file_key(picture)
                if key:
                    learnt[stamp] = key
        keys.append(key or stamp)  # A file that cannot be read still needs a key, for its fault.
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


def signature(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a whole picture's pixels (3, size, size)."""
    image = Image.merge("RGB", [Image.fromarray(channel) for channel in pixels])
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    chroma = np.asarray(small.reduce(SIDE // CHROMA_SIDE))[..., 1:]
    return np.asarray(small)[..., 0], chroma.transpose(2, 0, 1)
