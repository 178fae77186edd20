"""splits.csv: where every image of a user's data went."""

import json
from collections.abc import Sequence

import numpy as np

from raydebias.data.dataset import LEFT_OUT, SPLIT_TABLE, Dataset
from raydebias.data.listing import Item
from raydebias.data.readers.ties import HIDDEN
from raydebias.store import layout
from raydebias.store.tables import csv_bytes
from raydebias.store.written import Written

COLUMNS = ("path", "label", "split", "group")


def split_lines(
    items: list[Item], splits: np.ndarray, units: np.ndarray, absent: list[Item]
) -> list[tuple[str, str, str, str]]:
    """A set that is kept together is named by its first id, or else by its first image. `absent` were never read."""
    groups: dict[int, str] = {}
    for item, unit in zip(items, units.tolist(), strict=True):
        if _shown_id(item):
            groups.setdefault(unit, item.group)
    lines = []
    for item, split, unit in zip(items, splits.tolist(), units.tolist(), strict=True):
        groups.setdefault(unit, item.name)
        lines.append((item.name, item.label, split, groups[unit]))
    return lines + [(item.name, item.label, LEFT_OUT, _shown_id(item) or item.name) for item in absent]


def _shown_id(item: Item) -> str:
    return "" if item.group.startswith(HIDDEN) else item.group


def encode_splits(dataset: Dataset) -> bytes:
    """Of a user's data."""
    lines = json.loads((dataset.folder / SPLIT_TABLE).read_bytes())
    return csv_bytes((dict(zip(COLUMNS, line, strict=True)) for line in lines), COLUMNS)


def write_splits(written: Written, dataset: Dataset, kept: Sequence[str] = ()) -> str | None:
    """Returns the list's name. A generated benchmark has no files to list."""
    if not dataset.inventory:
        return None
    return written.write_list(layout.SPLITS, encode_splits(dataset), kept)
