"""Chooses how the pictures of a user's data become pixels."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.images.decoding.formats import EVERY_KIND, UNITLESS, WINDOWED, Levels, Range, common_range
from raydebias.images.decoding.pictures import (
    THREADS,
    Contents,
    Crop,
    Framing,
    Picture,
    is_ordinary,
    page_size,
    read_contents,
    read_deep,
)
from raydebias.images.decoding.pixels import stamp_key
from raydebias.images.decoding.store import MOST_ROWS, PictureStore, content_key, cut
from raydebias.images.table import Images, refuse
from raydebias.progress import Meter

SIZE_SAMPLE = 200
RANGE_SAMPLE = 300  # Of each kind of deep picture.
_CONTENTS = np.dtype([("pages", "u4"), ("deep_kind", "U16")])
_EXTREMES = np.dtype([("low", "f8"), ("high", "f8")])


def choose_framing(images: Images, spec: DataSpec, crop: Crop | None) -> Framing:
    """Good enough to cut the splits with. Its grey levels are then measured again, on the training split alone."""
    if spec.page is None:
        _refuse_pages(images, _contents(images, spec.page))
    return Framing(spec.image_size or natural_size(images, spec), crop, grey_levels(images, spec), spec.page)


def grey_levels(images: Images, spec: DataSpec) -> Levels | None:
    """From the training images, if there are any. Ranges are round, so they seldom change with the rows."""
    if spec.grey_levels == "full":
        return None
    if spec.grey_levels != "auto":
        low, high = map(float, spec.grey_levels.split(" to "))
        return ((EVERY_KIND, (low, high)),)
    contents = _contents(images, spec.page)
    rows = np.flatnonzero(np.isin(images.splits, ("", "train"))).tolist() or range(len(images))
    levels = []
    for kind in sorted({found.deep_kind for found in contents} - {""}):
        of_kind = [row for row in rows if contents[row].deep_kind == kind and kind not in (WINDOWED, UNITLESS)]
        levels.append((kind, _range(images, of_kind, kind, spec.page)))
    return tuple(levels)


def describe_levels(framing: Framing) -> tuple[str, ...]:
    """A note for each kind of deep picture in the data."""
    notes = []
    for kind, ends in framing.levels or ():
        subject = "Images" if kind == EVERY_KIND else f"{kind[0].upper()}{kind[1:]} images"
        if ends:
            reading = "are read over " + " to ".join(f"{end:,.10g}" for end in ends)
        else:
            reading = f"are each read over {'the window in their file' if kind == WINDOWED else 'their own range'}"
        notes.append(f"{subject} of over 8 bits {reading}. For another range: --set 'data.grey_levels=[LOW, HIGH]'")
    return tuple(note.replace("X-ray images of over 8 bits", "X-rays") for note in notes)


def natural_size(images: Images, spec: DataSpec) -> int:
    """The typical side of a sample spread over the data. Enlarging would add nothing."""
    images = images.where(images.splits != "test") or images  # The test split has no say, if there is another.
    sides = []
    stride = max(len(images.items) // SIZE_SAMPLE, 1)
    for picture in itertools.islice(images.pictures(), 0, None, stride):
        with contextlib.suppress(Exception):  # Decoding reports the faults.
            sides.append(math.prod(page_size(picture, spec.page or 1)) ** 0.5)
    # Where sides vary, coarse steps keep a few new images from changing the size of all.
    step = 8 if len(set(sides)) > 1 else 1
    typical = step * round(median(sides or [0]) / step)
    return min(max(typical, 8), spec.max_image_size)


def _contents(images: Images, page: int | None) -> list[Contents]:
    """Of every picture, since one deep file among thousands must not be read or cached as an ordinary one."""
    store = PictureStore("contents", page or 1)
    meter = Meter("Looking at image formats", len(images.items), quiet_seconds=1)
    contents = []
    for part in cut(images.pictures(), MOST_ROWS, as_bytes=False):
        # Bytes in memory are quicker to look at than to look up.
        unknown = [isinstance(picture, Path) or not is_ordinary(picture) for picture in part]
        pictures = list(itertools.compress(part, unknown))
        found = iter(remembered(store, _CONTENTS, pictures, lambda picture: read_contents(picture, page), map))
        for looked_up in unknown:
            header = next(found) if looked_up else None
            contents.append(Contents(*header) if header else Contents())
        meter.add(len(part))
    return contents


def _refuse_pages(images: Images, contents: list[Contents]) -> None:
    pairs = zip(images.items, contents, strict=True)
    several = [f"{item.name}: {found.pages} pages" for item, found in pairs if found.pages > 1]
    count = "1 file has" if len(several) == 1 else f"{len(several):,} files have"
    refuse(
        f"{count} several pages, such as channels or slices, and only one page of each can be read:",
        several,
        "Choose the page with --set data.page=N, counting from 1.",
    )


def _range(images: Images, rows: list[int], kind: str, page: int | None) -> Range | None:
    """From a sample that is chosen by name, so that new images replace little of it."""
    items = images.items
    chosen = set(heapq.nsmallest(RANGE_SAMPLE, rows, key=lambda row: content_key(ascii(items[row].name).encode())))
    sample = (picture for row, picture in enumerate(images.pictures()) if row in chosen)
    store = PictureStore("extremes", page or 1)
    meter = Meter("Measuring grey levels", len(chosen), quiet_seconds=1)
    extremes: list[Range] = []
    with ThreadPoolExecutor(THREADS) as pool:
        for part in cut(sample, 2 * THREADS, as_bytes=False):
            found = remembered(store, _EXTREMES, part, lambda picture: read_deep(picture, page).extremes(), pool.map)
            extremes += filter(None, found)
            meter.add(len(part))
    return common_range(kind, extremes) if extremes else None


def remembered(
    store: PictureStore,
    dtype: np.dtype,
    pictures: list[Picture],
    read: Callable[[Picture], tuple],
    map_over: Callable[..., Iterable[Any]],
) -> list[Any]:
    """What `read` gives for each picture, or None where it fails. An untouched file is read once."""

    def attempt(picture: Picture) -> tuple | None:
        try:
            return tuple(read(picture))
        except Exception:  # Decoding reports the faults.
            return None

    keys = [_key(picture) for picture in pictures]
    new = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in store}
    learnt = {key: found for key, found in zip(new, map_over(attempt, new.values()), strict=True) if found}
    store.add(list(learnt), np.array(list(learnt.values()), dtype))
    known = [key for key in keys if key in store]
    values = dict(zip(known, store.get(known).tolist(), strict=True)) if known else {}
    return [values.get(key) for key in keys]


def _key(picture: Picture) -> bytes:
    if isinstance(picture, Path):
        return stamp_key(picture)
    return content_key(picture if isinstance(picture, bytes) else picture.tobytes())
