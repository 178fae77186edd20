"""A folder whose labels stand in one or more tables, at its top or among its images."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, clean
from raydebias.data.readers.columns import PATH_NAMES, find_columns, published_names, squeezed
from raydebias.data.readers.label_file import list_label_file
from raydebias.data.readers.label_search import USUAL_NAME
from raydebias.data.readers.split_names import HELD_OUT, UNLABELLED, listed_split, split_in
from raydebias.data.readers.tables import SUFFIXES, read_rows
from raydebias.data.readers.ties import is_id_name
from raydebias.errors import InputError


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
    listing = parts[chosen[0]] if len(parts) == 1 else _joined(folder, parts, splits)
    return replace(listing, notes=(*notes, *listing.notes))


def with_held_out_tables(listing: Images, folder: Path, near: list[Path], spec: DataSpec) -> Images:
    """Adds the labelled images that a table such as test.csv has beside the one that was read."""
    (table,) = listing.tables
    lacking = set(HELD_OUT) - {item.split for item in listing.items}
    if "test" not in lacking or table.suffix.lower() not in SUFFIXES:
        return listing
    parts = {table: listing}
    files = {os.path.normpath(file) for file in listing.files}
    for path in near:
        if listed_split(path.stem) in lacking and _is_label_file(path, _header(table), spec):
            part = list_label_file(path, spec, root=folder)
            # One that adds no image to the first table is only a list, and is read as such.
            if not files.issuperset(map(os.path.normpath, part.files)):
                parts[path] = part
    if len(parts) == 1:
        return listing
    splits = {path: listed_split(path.stem) for path in parts} | {table: ""}
    joined = _joined(folder, parts, splits)
    notes = [f"The {splits[path]} split is read from {path.name}." for path in parts if path != table]
    return replace(joined, metrics=listing.metrics, notes=(*joined.notes, *notes))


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
