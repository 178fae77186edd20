"""A folder whose labels stand in one or more tables, at its top or among its images."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

from raydebias.data.listing import Listing
from raydebias.data.readers.columns import find_columns, published_names
from raydebias.data.readers.label_file import list_label_file
from raydebias.data.readers.matching import folded
from raydebias.data.readers.split_names import UNLABELLED, split_in
from raydebias.data.readers.tables import SUFFIXES, read_rows
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec
from raydebias.store.layout import is_own_table

# Formats that may hold labels, and that no reader takes.
UNREAD = (".txt", ".json", ".xls", ".ods", ".mat")
_USUAL_NAME = re.compile(r"label|metadata|annotation|class|truth|train", re.IGNORECASE)
_OWN_HEADERS = (b"path,prediction,confidence", b"label,method,")
MOST_TABLES = 200
TO_IGNORE = "To take the labels from the folders' names instead, add --set data.layout=class_folders"


def label_tables(folder: Path, images: list[Path], others: list[Path], spec: DataSpec) -> list[Path]:
    """The files that are meant to label these images, whether or not they can be read."""
    names = {folded(name) for path in images for name in (path.name, path.stem)}
    tables = [
        path
        for path in others
        if path.suffix.lower() in SUFFIXES
        or (path.suffix.lower() in UNREAD and path.parent == folder and _USUAL_NAME.search(path.stem))
    ]
    theirs = (path for path in tables if not is_own_table(path.name) and str(path) != spec.corrections)
    shown = (path for path in theirs if "submission" not in path.name.lower() and not path.name.startswith("~$"))
    nearest = sorted(shown, key=lambda path: len(path.parts))
    found = [path for path in nearest[:MOST_TABLES] if _is_meant(path, names, spec, path.parent == folder)]
    return found + [path for path in nearest[MOST_TABLES:] if path.name in {table.name for table in found}]


def _is_meant(path: Path, names: set[str], spec: DataSpec, at_top: bool) -> bool:
    """By its bytes, so that a faulty file is not passed over: reading it then names the fault."""
    if path.suffix.lower() in (".xls", ".ods", ".mat") or (
        path.suffix.lower() == ".xlsx" and _USUAL_NAME.search(path.stem)
    ):
        return True
    if path.suffix.lower() == ".xlsx":
        lines = [",".join(row) for _, row in itertools.islice(read_rows(path), 200)]
    else:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
        if start.startswith(_OWN_HEADERS):
            return False
        lines = start.decode(errors="replace").splitlines()
    cells = [[cell.strip() for cell in re.split(r"[,;\t|\"'{}\[\]:]", folded(line)) if cell.strip()] for line in lines]
    own = {folded(spec.path_column or "path"), folded(spec.label_column or "label")}
    if at_top and any(
        own <= set(words := re.findall(r"\w+", " ".join(row))) or own <= set(row) or published_names(words)
        for row in cells[:10]
    ):
        return True
    if path.suffix.lower() == ".txt":
        cells = [line.split() for line in map(folded, lines)]
    rows = [[cell.replace("\\", "/").rpartition("/")[2] for cell in row] for row in cells if len(row) > 1]
    named = [cell for row in rows for cell in row if cell in names]
    # Small numbers are the ids of many images, and also fill many tables that have nothing to do with them.
    sure = len({cell for cell in named if len(cell) > 3}) > 1
    return sure or (
        len(set(named)) > 1
        and bool(_USUAL_NAME.search(path.stem))
        and len(set(named)) >= min(len(rows) - 1, len(names) / 4)
    )


def list_label_folder(folder: Path, tables: list[Path], spec: DataSpec) -> Listing:
    """One table, or one for each split or folder."""
    readable = [path for path in tables if path.suffix.lower() in SUFFIXES]
    if not readable:
        raise InputError(f"{tables[0]} seems to hold labels. Save them as a CSV with path and label. {TO_IGNORE}")
    splits = {path: split_in(path.relative_to(folder).as_posix()) for path in readable}
    labelled = [path for path in readable if _has_label_column(path, spec)]
    if not labelled:  # They may have a column for each class. If not, reading the first names the fault.
        labelled = sorted(readable, key=lambda path: (splits[path] != "train", not _USUAL_NAME.search(path.stem)))
        labelled = [path for path in labelled if _header(path) == _header(labelled[0])]
    labelled = [path for path in labelled if splits[path] != UNLABELLED] or labelled
    if (
        len(labelled) > 1
        and len(at_top := [path for path in labelled if path.parent == folder]) == 1
        and not splits[at_top[0]]
    ):
        labelled = at_top
    by_split = len({splits[path] for path in labelled} - {""}) == len(labelled)
    by_folder = len({path.parent for path in labelled}) == len(labelled) and len({path.name for path in labelled}) == 1
    if len(labelled) > 1 and not by_split and not by_folder:
        names = ", ".join(str(path.relative_to(folder)) for path in labelled[:10])
        raise InputError(
            f"{folder} has several label files ({names}). Give one as --data, with a split column if you have splits."
        )
    try:
        parts = {path: list_label_file(path, spec, root=folder) for path in labelled}
    except InputError as error:
        raise InputError(f"{error}\n{TO_IGNORE}") from None
    notes = [f"The labels are read from {', '.join(str(path.relative_to(folder)) for path in labelled[:5])}."]
    notes += [not_read(path.relative_to(folder)) for path in tables if path not in parts][:3]
    listing = parts[labelled[0]] if len(parts) == 1 else _joined(folder, parts, splits)
    return replace(listing, notes=tuple(notes))


def not_read(path: Path) -> str:
    return f"{path} is not read. If it holds the splits, copy them into a split column of the label file."


def _header(path: Path) -> list[str]:
    return next(read_rows(path))[1]


def _has_label_column(path: Path, spec: DataSpec) -> bool:
    header = _header(path)
    plain = DataSpec(path_column=spec.path_column, label_column=spec.label_column)
    try:
        return "label" in find_columns(header, plain, path, True, **published_names(header))
    except InputError:
        return False


def _joined(folder: Path, parts: dict[Path, Listing], splits: dict[Path, str]) -> Listing:
    """Images are named by their paths from `folder`, since two tables may use one id."""
    columns = next(iter(parts.values())).extra_columns
    items, files = [], []
    for table, part in parts.items():
        for item, file in zip(part.items, part.files, strict=True):
            name = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else item.name
            cells = dict(zip(part.extra_columns, item.extra, strict=True))
            extra = tuple(cells.get(column, "") for column in columns)
            items.append(item._replace(name=name, split=item.split or splits[table], extra=extra, line=0))
            files.append(file)
    return replace(Listing.of_files(items, files), extra_columns=columns)
