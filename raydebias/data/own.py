"""Builds a prepared dataset from a listing: decodes it once, finds its faults, and splits it."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import median

import numpy as np

from raydebias.data.dataset import SPLITS, DatasetWriter, allocate
from raydebias.data.listing import Item, Listing, refuse
from raydebias.data.pictures import decode_into, open_picture
from raydebias.data.sampling import limited_rows, noisy_labels
from raydebias.data.splitting import cut_splits, inseparable
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec

LARGEST_AUTO_SIZE = 224
SIZE_SAMPLE = 200
COPY_BYTES = 2**24


def build_own(listing: Listing, spec: DataSpec, writer: DatasetWriter) -> None:
    classes = _names((item.label for item in listing.items), "labels")
    if len(classes) < 2:
        raise InputError(f"{spec.source} needs at least two classes, and has: {', '.join(classes) or 'none'}.")
    size = spec.image_size or _natural_size(listing)
    scratch = writer.folder / "decoded.npy"
    pixels = allocate(scratch, (len(listing.items), 3, size, size), np.uint8)
    faults = decode_into(pixels, listing.pictures())
    unreadable = [f"{listing.items[row].name}: {fault}" for row, fault in faults.items()]
    readable = np.delete(np.arange(len(pixels)), list(faults))
    items = [listing.items[row] for row in readable]
    if len({item.label for item in items}) < 2:
        refuse(
            "Too few images can be read. Paths in a label file start from its folder, or data.image_folder:", unreadable
        )

    bias_values = _names((item.bias for item in items if item.bias), "bias values")
    labels, bias = (
        _numbers([item.label for item in items], classes),
        _numbers([item.bias for item in items], bias_values),
    )
    pictures = [hashlib.blake2b(pixels[row], digest_size=12).digest() for row in readable]
    groups = [item.group for item in items]
    try:
        given = np.array([item.split for item in items], "U5")
        splits = cut_splits(given, labels, inseparable(pictures, groups), spec)
    except InputError as error:
        refuse(f"{error} These images cannot be read:", unreadable)
        raise

    names = {}
    for split in SPLITS:
        rows = np.flatnonzero(splits == split)
        rows = rows[limited_rows(spec, split, len(rows))]
        stored = writer.add_split(split, noisy_labels(spec, split, labels[rows], len(classes)), bias[rows], size)
        step = max(COPY_BYTES // pixels[0].nbytes, 1)
        for start in range(0, len(rows), step):
            stored[start : start + step] = pixels[readable[rows[start : start + step]]]
        names[split] = [items[row].name for row in rows]
    brightest = int(pixels.max())
    del pixels
    scratch.unlink()
    findings = {
        "unreadable": unreadable,
        "duplicates": [_describe(rows, items, splits) for rows in _sharing(pictures)],
        "straddling_ids": [groups[rows[0]] for rows in _sharing(groups) if len(set(splits[rows])) > 1],
        "untrained_classes": np.delete(classes, labels[splits == "train"]).tolist(),
        "brightest": brightest,
        "names": names,
    }
    writer.add_findings(findings)
    usual = _usual_bias(labels[splits == "train"], bias[splits == "train"], len(classes))
    writer.finish(classes, bias_values, usual, metrics=listing.metrics)


def _names(values: Iterable[str], what: str) -> list[str]:
    """The distinct values in a fixed order, numbers by size."""
    names = sorted(set(values), key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))
    alike = _sharing([name.casefold().removesuffix(".0") for name in names])
    # Single letters in both cases are classes of handwriting, not slips.
    slips = (" and ".join(f"'{names[row]}'" for row in rows) for rows in alike if len(names[rows[-1]]) > 1)
    refuse(f"These {what} may be the same or not. Spell them alike, or name them apart:", slips)
    return names


def _numbers(values: list[str], names: list[str]) -> np.ndarray:
    number = {name: index for index, name in enumerate(names)}
    return np.array([number.get(value, -1) for value in values])


def _natural_size(listing: Listing) -> int:
    """The typical side of a sample spread over the data. Enlarging would add nothing."""
    sides = []
    for picture in itertools.islice(listing.pictures(), 0, None, max(len(listing.items) // SIZE_SAMPLE, 1)):
        with contextlib.suppress(Exception), open_picture(picture) as image:  # Decoding reports the faults.
            sides.append((image.width * image.height) ** 0.5)
    return min(max(round(median(sides or [0])), 8), LARGEST_AUTO_SIZE)


def _sharing(keys: Sequence[Hashable]) -> list[list[int]]:
    """The sets of rows that have one key, which is not empty."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return [found for key, found in rows.items() if key and len(found) > 1]


def _describe(rows: list[int], items: list[Item], splits: np.ndarray) -> list[dict[str, str]]:
    return [{"name": items[row].name, "label": items[row].label, "split": str(splits[row])} for row in rows]


def _usual_bias(labels: np.ndarray, bias: np.ndarray, classes: int) -> list[int]:
    """Each class's most common bias value, or -1 where none is known."""
    known = (bias[(labels == label) & (bias >= 0)] for label in range(classes))
    return [int(np.bincount(values).argmax()) if len(values) else -1 for values in known]
