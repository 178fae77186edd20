"""Second files that give the splits: how they are found, what each says, and how they are applied."""

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import image_files, is_clutter, is_image
from raydebias.images.readers.columns import PATH_NAMES, squeezed
from raydebias.images.readers.ids import is_id_name, known_id
from raydebias.images.readers.label_file import folded
from raydebias.images.readers.label_folder import MOST_TABLES, OPAQUE
from raydebias.images.readers.split_names import (
    HELD_OUT,
    exact_split,
    flagged_split,
    found_splits,
    listed_split,
    most_held_out,
    names_splits,
    split_in,
    split_value,
    table_splits,
    words_in,
)
from raydebias.images.readers.tables import SUFFIXES, open_text, read_rows, refuse_large
from raydebias.images.table import LEFT_OUT, Images, clean
from raydebias.store.layout import is_own_file
from raydebias.store.tables import unguarded

ADVICE = (
    "Test images might train if the splits were cut anew. Name the file that has them with --set data.split_file=FILE: "
    "a CSV with path and split is always clear. To pass over such files, add --set data.split_file=none"
)
LIST_FOLDERS = re.compile(r".*splits?|meta(data)?|.*lists?|image_?sets|annotations?|partitions?", re.IGNORECASE)
_OUTPUTS = re.compile(
    r"(train|val|test|sample)?(submission|result|predict(ed|ion)?|log|loss(es)?|history|metric|score|output)s?"
)
_UNREADABLE = (".npy", ".npz", ".pkl", ".pickle", ".parquet", ".yaml", ".yml")
Claims = dict[int, str]  # A split for some rows of a table.
LINE_SUFFIXES = (".txt", ".lst", ".list")
READABLE = (*SUFFIXES, *LINE_SUFFIXES, ".json")
LIST_SUFFIXES = (*READABLE, *OPAQUE, *_UNREADABLE)
Lookup = Callable[[str], list[int]]
_SEPARATORS = re.compile(r"[\s,;]+")
_LAST_CELL = re.compile(r"[\s,;]+(?=[^\s,;]+$)")


class ImageIndex:
    """Finds the rows of a table that a cell names. `files` has each item's, or is empty."""

    def __init__(self, images: Images, files: list[Path]) -> None:
        self.images = images
        self.files = files or [Path(item.name) for item in images.items]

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
        for row, item in enumerate(self.images.items):
            rows[known_id(item.extra[at])].append(row)
        rows.pop("", None)
        return lambda cell: rows.get(known_id(cell), [])

    def by_folder(self) -> Lookup:
        """For the folder of one patient or video. A list may name the video's file."""
        rows = defaultdict(list)
        for row, (item, file) in enumerate(zip(self.images.items, self.files, strict=True)):
            name = file.parent.name
            if name and clean(name) != item.label and not split_in(name):
                rows[folded(name)].append(row)

        def lookup(cell: str) -> list[int]:
            named = PurePosixPath(folded(cell))
            return rows.get(named.name) or rows.get(named.stem, [])

        if len(rows) < 2:
            return lambda _: []
        return lookup


def files_near(folders: Iterable[Path]) -> list[Path]:
    """What lies in these folders, or in one of theirs that is named for holding lists."""
    found = []
    for folder in dict.fromkeys(folders):
        for path in folder.glob("*"):
            if LIST_FOLDERS.fullmatch(path.name):
                found += [*path.glob("*"), *path.glob("*/*")]
            else:
                found.append(path)
    known = (path for path in found if path.suffix.lower() in LIST_SUFFIXES)
    wanted = (path for path in known if not _is_output(path) and not is_clutter(path.name))
    return sorted({path for path in wanted if path.is_file() and not is_own_file(path)})


def _is_output(path: Path) -> bool:
    """As test_scores.csv is, but not blossom_test.txt or hair_loss_splits.csv."""
    words = words_in(path.stem)
    return any(map(_OUTPUTS.fullmatch, words)) and words[-1] not in ("split", "splits")


def holds_only_splits(path: Path) -> bool:
    """Such a file names the images, but is no label file."""
    if path.suffix.lower() not in SUFFIXES:
        return names_splits(path.stem)
    with contextlib.suppress(InputError):
        _, header = next(read_rows(path))
        others = [name for name in header if name and squeezed(name) not in PATH_NAMES]
        return bool(others) and all(names_splits(name) or flagged_split(name) for name in others)
    return False


def with_named_file(images: Images, files: list[Path], place: Path, spec: DataSpec) -> Images:
    """`place` is a file, or a folder of lists. It overrules all else."""
    index = ImageIndex(images, files)
    paths = [place]
    if place.is_dir():
        paths = list(filter(_may_hold_splits, files_near([place])))
    found = _claims_by_file(paths, index, spec)
    if not found:
        raise InputError(f"data.split_file: {place} names none of the images. It needs the columns path and split.")
    claims = _merged(found)
    items = [item._replace(split=claims.get(row, item.split)) for row, item in enumerate(images.items)]
    return _finished(replace(images, items=items), claims, list(found))


def with_found_files(images: Images, files: list[Path], near: list[Path], spec: DataSpec) -> Images:
    """They only ever hold more images out. An unclear one is refused where the data has no other test split."""
    known = {item.split for item in images.items}
    index = ImageIndex(images, files)
    if len(near) > MOST_TABLES:  # Each image may have notes of its own.
        stems = {file.stem for file in files}
        near = [path for path in near if path.stem not in stems]
    if "test" in known:
        # Beside data that has a test split, a table under any other name is another way to split it.
        near = [path for path in near if listed_split(path.stem) or names_splits(path.stem)]
    paths = near[:MOST_TABLES]
    try:
        wanted = (path for path in paths if _may_hold_splits(path) and not _is_of_other_images(path, known))
        found = _claims_by_file(wanted, index, spec)
        found = {path: claims for path, claims in found.items() if not _trains_on_test(images, claims)}
        claims = _merged(found)
        _check_coverage(images, claims, list(found))
    except InputError as error:
        if "test" in known:
            return images
        raise InputError(f"{error} {ADVICE}") from None
    items = list(images.items)
    for row, split in claims.items():
        items[row] = items[row]._replace(split=most_held_out([items[row].split, split]) or split)
    if not any(new.split in HELD_OUT and new.split != old.split for old, new in zip(images.items, items, strict=True)):
        return images
    return _finished(replace(images, items=items), claims, list(found))


def _claims_by_file(paths: Iterable[Path], index: ImageIndex, spec: DataSpec) -> dict[Path, Claims]:
    """Of the files that name any image."""
    read = {path: read_splits(path, index, spec) for path in paths}
    return {path: claims for path, claims in read.items() if claims}


def _trains_on_test(images: Images, claims: Claims) -> bool:
    """Such a file is of another way to split the same images."""
    return any(split == "train" and images.items[row].split == "test" for row, split in claims.items())


def _may_hold_splits(path: Path) -> bool:
    suffix = path.suffix.lower()
    if listed_split(path.stem):
        return suffix not in _UNREADABLE
    if names_splits(path.stem):
        return True
    if suffix not in SUFFIXES:
        return False
    with contextlib.suppress(InputError):
        header, *rows = (row for _, row in itertools.islice(read_rows(path), 200))
        if "prediction" in header:  # One of the audit's lists, under another name.
            return False
        named = any(squeezed(name) == "split" or flagged_split(name) for name in header)
        cells = itertools.chain.from_iterable(rows)
        return named or any(exact_split(cell) in ("train", "test") for cell in cells)
    return False


def _is_of_other_images(path: Path, known: set[str]) -> bool:
    """A competition's test images have a folder and no labels, and their ids may be those of training images."""
    split = listed_split(path.stem)
    if split not in HELD_OUT or split in known:
        return False
    folders = (folder for folder in path.parent.glob("*/") if split_in(folder.name) == split)
    return any(image_files(folder, tolerant=True) for folder in folders)


def _merged(found: dict[Path, Claims]) -> Claims:
    """Lists may overlap, as trainval.txt and val.txt do. Two accounts of one held-out split must agree."""
    accounts: dict[str, tuple[Path, set[int]]] = {}
    merged: Claims = {}
    for path, claims in found.items():
        for split in set(claims.values()) & set(HELD_OUT):
            rows = {row for row, claimed in claims.items() if claimed == split}
            other, others = accounts.setdefault(split, (path, rows))
            if rows != others:
                raise InputError(f"{other} and {path} give different {split} splits.")
        for row, split in claims.items():
            merged[row] = most_held_out([merged.get(row, ""), split]) or split
    return merged


def _unplaced(images: Images, claims: Claims) -> list[int]:
    """Where only held-out images are listed, the rest train."""
    if "train" not in claims.values():
        return []
    return [row for row, item in enumerate(images.items) if row not in claims and not item.split]


def _check_coverage(images: Images, claims: Claims, paths: list[Path]) -> None:
    count = len(_unplaced(images, claims))
    held_out = not set(claims.values()).isdisjoint(HELD_OUT)
    if count and (not held_out or 2 * count > len(images.items)):
        raise InputError(f"{paths[0]} seems to hold splits, but gives none to {count:,} of the images.")


def _finished(images: Images, claims: Claims, paths: list[Path]) -> Images:
    notes = [f"The splits are read from {', '.join(path.name for path in paths[:5])}."]
    items = list(images.items)
    unplaced = _unplaced(images, claims)
    for row in unplaced:
        items[row] = items[row]._replace(split=LEFT_OUT)
    return replace(images, items=items, tables=(*images.tables, *paths), notes=(*images.notes, *notes))


def _shared_end(folders: list[str], parts: tuple[str, ...]) -> int:
    pairs = list(zip(reversed(folders), map(folded, reversed(parts)), strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))


def read_splits(path: Path, index: ImageIndex, spec: DataSpec) -> dict[int, str]:
    """The split of each row of the table that the file names."""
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
        rows = [row for row in rows if index.images.items[row].split == split] or rows
    if len({index.files[row] for row in rows}) > 1:
        first, second = (index.images.items[row].name for row in rows[:2])
        raise InputError(f"In {path}, '{cell[:100]}' may be {first} or {second}.")
    return rows


def _id_column(path: Path, columns: list[list[str]], index: ImageIndex) -> tuple[int, Lookup] | None:
    """For a file that places patients, and not images."""
    if any(squeezed(column[0]) in PATH_NAMES[:-1] for column in columns):
        return None
    for extra, name in enumerate(index.images.extra_columns):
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
    names = index.images.extra_columns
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
