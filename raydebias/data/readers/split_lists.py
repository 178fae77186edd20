"""What one second file says of the splits: it lists one split's images, or gives each image's split."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, clean
from raydebias.data.pictures import is_image
from raydebias.data.readers.columns import PATH_NAMES, squeezed
from raydebias.data.readers.matching import folded
from raydebias.data.readers.split_columns import found_splits, names_splits, table_splits
from raydebias.data.readers.split_names import listed_split, most_held_out, split_in, split_value, words_in
from raydebias.data.readers.tables import SUFFIXES, open_text, read_rows, refuse_large
from raydebias.data.readers.ties import is_id_name, known_id
from raydebias.errors import InputError
from raydebias.store.tables import unguarded

LINE_SUFFIXES = (".txt", ".lst", ".list")
READABLE = (*SUFFIXES, *LINE_SUFFIXES, ".json")
Lookup = Callable[[str], list[int]]
_SEPARATORS = re.compile(r"[\s,;]+")
_LAST_CELL = re.compile(r"[\s,;]+(?=[^\s,;]+$)")


class ImageIndex:
    """Finds the rows of a listing that a cell names. `files` has each item's, or is empty."""

    def __init__(self, listing: Images, files: list[Path]) -> None:
        self.listing = listing
        self.files = files or [Path(item.name) for item in listing.items]

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, file in enumerate(self.files):
            for name in {file.name, file.stem}:
                rows[folded(name)].append(row)
        return rows

    def rows(self, cell: str) -> list[int]:
        """One path must end with the other."""
        *folders, name = folded(unguarded(cell)).replace("\\", "/").split("/")
        folders = [part for part in folders if part not in ("", ".", "..")]
        found = self._by_name.get(name, [])
        if not folders:
            return found
        shared = {row: _shared_end(folders, self.files[row].parts[:-1]) for row in found}
        most = max(shared.values(), default=0)
        return [row for row in found if most and shared[row] == most]

    def by_column(self, at: int) -> Lookup:
        rows = defaultdict(list)
        for row, item in enumerate(self.listing.items):
            rows[known_id(item.extra[at])].append(row)
        rows.pop("", None)
        return lambda cell: rows.get(known_id(cell), [])

    def by_folder(self) -> Lookup:
        """For the folder of one patient or video. A list may name the video's file."""
        rows = defaultdict(list)
        for row, (item, file) in enumerate(zip(self.listing.items, self.files, strict=True)):
            name = file.parent.name
            if name and clean(name) != item.label and not split_in(name):
                rows[folded(name)].append(row)

        def lookup(cell: str) -> list[int]:
            named = PurePosixPath(folded(cell))
            return rows.get(named.name) or rows.get(named.stem, [])

        if len(rows) < 2:
            return lambda _: []
        return lookup


def _shared_end(folders: list[str], parts: tuple[str, ...]) -> int:
    pairs = list(zip(reversed(folders), map(folded, reversed(parts)), strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))


def read_splits(path: Path, index: ImageIndex, spec: DataSpec) -> dict[int, str]:
    """The split of each row of the listing that the file names."""
    rows = _rows(path, index)
    columns = [list(column) for column in itertools.zip_longest(*rows, fillvalue="")]
    by_id = _id_column(path, columns, index)
    by_image = None if by_id else _best_column(columns, index.rows)
    key = by_id or by_image or _unnamed_id_column(columns, index)
    if key is None:
        if len(rows) > 1 and names_splits(path.stem) and not listed_split(path.stem):
            raise InputError(f"{path} seems to hold splits, but names none of the images.")
        return {}
    at, lookup = key
    start = 0 if lookup(columns[at][0]) else 1
    others = {}
    for number, column in enumerate(columns):
        if number != at:
            name = column[0] if start else f"{path.stem}, column {number + 1}"
            others[name] = column[start:]
    splits = _splits(path, others, len(rows) - start, spec)
    claims: dict[int, str] = {}
    for cell, split in zip(columns[at][start:], splits, strict=True):
        named_rows = _one_image(path, cell, split, index) if by_image else lookup(cell)
        for row in named_rows:
            claims[row] = most_held_out([claims.get(row, ""), split]) or split
    return claims


def _splits(path: Path, columns: dict[str, list[str]], count: int, spec: DataSpec) -> list[str]:
    wanted = (spec.column("split") or "split").casefold()
    stated = {name: cells for name, cells in columns.items() if name.casefold() == wanted}
    if stated:
        flags = table_splits(stated, {}, [], spec, path)
        (cells,) = stated.values()
        if flags:
            return flags.splits
        odd = [cell for cell in cells if not split_value(cell)]
        if odd:
            raise InputError(f"{path} has the split '{odd[0][:40]}', which is not train, val, test or left out.")
        return [split_value(cell) for cell in cells]
    found = found_splits(columns, [], path)
    if found:
        return found.splits
    split = listed_split(path.stem)
    if split:
        return [split] * count
    raise InputError(f"{path} names the images, but it is not clear which of them are for training.")


def _one_image(path: Path, cell: str, split: str, index: ImageIndex) -> list[int]:
    rows = index.rows(cell)
    if len(rows) > 1:
        rows = [row for row in rows if index.listing.items[row].split == split] or rows
    if len({index.files[row] for row in rows}) > 1:
        first, second = (index.listing.items[row].name for row in rows[:2])
        raise InputError(f"In {path}, '{cell[:100]}' may be {first} or {second}.")
    return rows


def _id_column(path: Path, columns: list[list[str]], index: ImageIndex) -> tuple[int, Lookup] | None:
    """For a file that places patients, and not images."""
    if any(squeezed(column[0]) in PATH_NAMES[:-1] for column in columns):
        return None
    for extra, name in enumerate(index.listing.extra_columns):
        if not is_id_name(name):
            continue
        for at, column in enumerate(columns):
            in_file_name = len(columns) == 1 and words_in(name)[0] in path.stem.casefold()
            if squeezed(column[0]) == squeezed(name) or in_file_name:
                return at, index.by_column(extra)
    return None


def _unnamed_id_column(columns: list[list[str]], index: ImageIndex) -> tuple[int, Lookup] | None:
    """For a list of patients or videos that does not say so."""
    if any(is_image(Path(column[-1])) for column in columns):
        return None  # It lists other images, which may share patients or folders' names with these.
    names = index.listing.extra_columns
    lookups = [index.by_column(extra) for extra, name in enumerate(names) if is_id_name(name)]
    for lookup in (*lookups, index.by_folder()):
        key = _best_column(columns, lookup)
        if key is None:
            continue
        found = [bool(lookup(cell)) for cell in columns[key[0]]]
        if 2 * sum(found) >= len(found):
            return key
    return None


def _best_column(columns: list[list[str]], lookup: Lookup) -> tuple[int, Lookup] | None:
    """The one in which `lookup` finds the most."""
    hits = []
    for at, column in enumerate(columns):
        # Small numbers are the ids of many images, and also the epochs of a log and the labels of a list.
        numbers = squeezed(column[0]) in PATH_NAMES or (at == 0 and (len(columns) == 1 or column[0].isdecimal()))
        cells = {cell for cell in column if numbers or not cell.isdecimal()}
        hits.append(sum(bool(lookup(cell)) for cell in cells))
    return (hits.index(max(hits)), lookup) if any(hits) else None


def _rows(path: Path, index: ImageIndex) -> list[list[str]]:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        rows = [row for _, row in read_rows(path)]
        if any(cell.casefold() == "split" for row in rows[1:10] for cell in row):
            raise InputError(f"The first row of {path} must be the header, with no title above it.")
        return rows
    if suffix not in READABLE:
        raise InputError(f"{path} seems to hold splits, in a format that cannot be read.")
    refuse_large(path)
    with open_text(path, newline=None) as file:
        text = file.read()
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text.")
    if suffix == ".json":
        return _json_rows(path, text)
    return [_cells(line.strip(), index) for line in text.split("\n") if line.strip()]


def _cells(line: str, index: ImageIndex) -> list[str]:
    """A file's name may hold spaces."""
    for cells in ([line], _LAST_CELL.split(line)):
        if index.rows(cells[0].strip('"')):
            return [cell.strip('"') for cell in cells]
    return _SEPARATORS.split(line)


def _json_rows(path: Path, text: str) -> list[list[str]]:
    """Each value beside its key, for {"test": [names]} and {name: "test"} alike."""
    try:
        record = json.loads(text)
        pairs = record.items() if isinstance(record, dict) else [("", record)]
        rows = []
        for key, value in pairs:
            rows += [[leaf, key] for leaf in _leaves(value)]
        return rows
    except (ValueError, RecursionError):
        raise InputError(f"{path} seems to hold splits, but is not valid JSON.") from None


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    else:
        yield clean(value)
