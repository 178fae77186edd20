"""A folder whose labels stand in one or more tables, and how those are found among its files."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.readers.columns import LABEL_NAMES, PATH_NAMES, find_columns, published_names, squeezed
from raydebias.images.readers.ids import is_id_name
from raydebias.images.readers.label_file import folded, list_label_file
from raydebias.images.readers.split_names import HELD_OUT, UNLABELLED, listed_split, split_in
from raydebias.images.readers.tables import SUFFIXES, read_rows, workbook_sheets
from raydebias.images.table import Images, clean

# Formats that may hold labels, and that no reader takes.
OPAQUE = (".xls", ".ods", ".mat")
USUAL_NAME = re.compile(r"label|metadata|annotation|truth|train", re.IGNORECASE)
_OWN_HEADERS = ("path,prediction,confidence", "label,method,")
_PHRASE = re.compile(r"[^,;\t|\"'{}\[\]:]+")  # What stands between the punctuation of a table or of JSON.
MOST_TABLES = 200


def list_label_folder(folder: Path, tables: list[Path], spec: DataSpec) -> Images:
    """One table, or one for each split or folder."""
    readable = [path for path in tables if path.suffix.lower() in SUFFIXES]
    if not readable:
        raise InputError(f"{tables[0]} seems to hold labels. Save them as a CSV with path and label.")
    splits = {path: split_in(path.relative_to(folder).as_posix()) for path in readable}
    chosen = _choose(folder, splits, spec)
    parts = {path: list_label_file(path, spec, root=folder) for path in chosen}
    notes = [f"The labels are read from {', '.join(str(path.relative_to(folder)) for path in chosen[:5])}."]
    notes += [not_read(path.relative_to(folder)) for path in tables if path not in parts][:3]
    images = parts[chosen[0]] if len(parts) == 1 else _joined(folder, parts, splits)
    return replace(images, notes=(*notes, *images.notes))


def with_held_out_tables(images: Images, folder: Path, near: list[Path], spec: DataSpec) -> Images:
    """Adds the labelled images that a table such as test.csv has beside the one that was read."""
    (table,) = images.tables
    lacking = set(HELD_OUT) - {item.split for item in images.items}
    if "test" not in lacking or table.suffix.lower() not in SUFFIXES:
        return images
    parts = {table: images}
    files = {os.path.normpath(file) for file in images.files}
    for path in near:
        if listed_split(path.stem) in lacking and _is_label_file(path, _header(table), spec):
            part = list_label_file(path, spec, root=folder)
            # One that adds no image to the first table is only a list, and is read as such.
            if not files.issuperset(map(os.path.normpath, part.files)):
                parts[path] = part
    if len(parts) == 1:
        return images
    splits = {path: listed_split(path.stem) for path in parts} | {table: ""}
    joined = _joined(folder, parts, splits)
    notes = [f"The {splits[path]} split is read from {path.name}." for path in parts if path != table]
    return replace(joined, metrics=images.metrics, notes=(*joined.notes, *notes))


def _is_label_file(path: Path, like: list[str], spec: DataSpec) -> bool:
    if path.suffix.lower() not in SUFFIXES or not path.stat().st_size:
        return False
    return _header(path) == like or has_label_column(path, spec)


def not_read(path: Path) -> str:
    return f"{path} is not read. If it holds splits or labels, copy them into a label file."


def repeats_classes(tables: list[Path], classes: set[str], spec: DataSpec) -> bool:
    """Whether none of the tables has a label column, and each has another that only repeats these classes."""
    for path in tables:
        if path.suffix.lower() not in SUFFIXES or has_label_column(path, spec):
            return False
        rows = [row for _, row in itertools.islice(read_rows(path), 1, 500)]
        if not any(classes.issuperset(map(clean, column)) for column in zip(*rows, strict=False)):
            return False
    return True


def class_column_beside_ids(tables: list[Path], classes: set[str]) -> str | None:
    """Of a table that repeats the classes, but must be read for its ids."""
    header, *rows = (row for _, row in itertools.islice(read_rows(tables[0]), 500))
    columns = dict(zip(header, zip(*rows, strict=False), strict=False))
    named = next((name for name, cells in columns.items() if classes.issuperset(map(clean, cells))), None)
    ids = (name for name in header if name != named and is_id_name(name) and squeezed(name) not in PATH_NAMES)
    return named if any(ids) else None


def _choose(folder: Path, splits: dict[Path, str], spec: DataSpec) -> list[Path]:
    found = [path for path in splits if has_label_column(path, spec)]
    if not found:  # They may have a column for each class. If not, reading the first names the fault.
        found = sorted(splits, key=lambda path: (splits[path] != "train", not USUAL_NAME.search(path.stem)))
        found = [path for path in found if set(_header(path)) == set(_header(found[0]))]
    found = [path for path in found if splits[path] != UNLABELLED] or found
    largest = max(found, key=lambda path: path.stat().st_size)
    at_top = [path for path in found if path.parent == folder]
    of_splits = [path for path in found if splits[path]]
    if len(found) == 1 or (at_top == [largest] and not splits[largest]):
        return [largest]
    if largest in of_splits and len({splits[path] for path in of_splits}) == len(of_splits) > 1:
        return of_splits
    if len({path.parent for path in found}) == len(found) and len({path.name for path in found}) == 1:
        return found
    names = ", ".join(str(path.relative_to(folder)) for path in found[:10])
    raise InputError(
        f"{folder} has several label files ({names}). Give one as --data, with a split column if you have splits."
    )


def _header(path: Path) -> list[str]:
    return next(read_rows(path))[1]


def has_label_column(path: Path, spec: DataSpec) -> bool:
    if path.suffix.lower() not in SUFFIXES:
        return False
    header = _header(path)
    plain = DataSpec(path_column=spec.path_column, label_column=spec.label_column)
    try:
        return "label" in find_columns(header, plain, path, True, **published_names(header))
    except InputError:
        return False


def _distinct(parts: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """In the order in which they first appear."""
    return tuple(dict.fromkeys(itertools.chain.from_iterable(parts)))


def _joined(folder: Path, parts: dict[Path, Images], splits: dict[Path, str]) -> Images:
    """Images are named by their paths from `folder`, since two tables may use one id."""
    columns = _distinct(part.extra_columns for part in parts.values())
    items = []
    files = []
    for table, part in parts.items():
        for item, file in zip(part.items, part.files, strict=True):
            name = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else item.name
            cells = dict(zip(part.extra_columns, item.extra, strict=True))
            extra = tuple(cells.get(column, "") for column in columns)
            items.append(item._replace(name=name, split=item.split or splits[table], extra=extra, line=0))
            files.append(file)
    notes = _distinct(part.notes for part in parts.values())
    return replace(Images.of_files(items, files), extra_columns=columns, tables=tuple(parts), notes=notes)


def label_tables(folder: Path, images: list[Path], others: list[Path], spec: DataSpec) -> list[Path]:
    names = {folded(path.name) for path in images} | {folded(path.stem) for path in images}

    def may_be(path: Path) -> bool:
        suffix = path.suffix.lower()
        depth = len(path.relative_to(folder).parts)
        if "submission" in path.name.lower() or path.name.startswith("~$"):
            return False
        usual = depth == 1 and suffix in (".txt", *OPAQUE) and bool(USUAL_NAME.search(path.stem))
        return suffix in SUFFIXES or usual or (suffix == ".json" and depth <= 2)

    nearest = sorted(filter(may_be, others), key=lambda path: len(path.parts))
    found = [path for path in nearest[:MOST_TABLES] if _is_meant(path, names, spec, path.parent == folder)]
    found_names = {table.name for table in found}
    return found + [path for path in nearest[MOST_TABLES:] if path.name in found_names]


def _is_meant(path: Path, names: set[str], spec: DataSpec, at_top: bool) -> bool:
    """By a search of its text, so that a faulty file is not passed over: reading it then names the fault."""
    suffix = path.suffix.lower()
    usual = bool(USUAL_NAME.search(path.stem))
    if suffix in OPAQUE:
        return True
    try:
        lines = _first_lines(path)
    except InputError:
        return usual
    if lines and lines[0].startswith(_OWN_HEADERS):
        return False
    rows = [_phrases(line, suffix) for line in lines]
    possible_headers = rows[:10] if at_top else rows[:1]
    if suffix in SUFFIXES and any(_is_header(row, spec) for row in possible_headers):
        return True
    named = _images_named(rows, names)
    # Small numbers are the ids of many images, and also fill many tables that have nothing to do with them.
    if len({name for name in named if len(name) > 3}) > 1:
        return True
    return usual and len(named) > 1 and len(named) >= min(len(rows) - 1, len(names) / 4)


def _first_lines(path: Path) -> list[str]:
    if path.suffix.lower() == ".xlsx":
        lines = []
        for rows in workbook_sheets(path).values():
            lines += [",".join(row) for row in rows[:200]]
        return lines
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        return file.read(2**16).replace("\0", "").splitlines()  # Without its zeros, UTF-16 shows its ASCII.


def _phrases(line: str, suffix: str) -> list[str]:
    if suffix == ".txt":
        return folded(line).split()
    return [phrase.strip() for phrase in _PHRASE.findall(folded(line)) if phrase.strip()]


def _images_named(rows: list[list[str]], names: set[str]) -> set[str]:
    """Of those that have something beside them, which may be a label."""
    named = set()
    for row in rows:
        if len(row) < 2:
            continue
        for phrase in row:
            name = phrase.replace("\\", "/").rpartition("/")[2]
            # An export may put its own id before each file's name.
            if name in names or ("." in name and name.partition("-")[2] in names):
                named.add(name)
    return named


def _is_header(row: list[str], spec: DataSpec) -> bool:
    cells = set(map(squeezed, row))
    has_path = not cells.isdisjoint({*PATH_NAMES, squeezed(spec.path_column or "")})
    has_label = not cells.isdisjoint({*LABEL_NAMES, squeezed(spec.label_column or "")})
    return (has_path and has_label) or bool(published_names(row))
