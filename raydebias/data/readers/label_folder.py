"""A folder whose labels stand in one or more tables, at its top or among its images."""

import itertools
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing, clean
from raydebias.data.readers.columns import find_columns, published_names
from raydebias.data.readers.label_file import list_label_file
from raydebias.data.readers.label_search import USUAL_NAME
from raydebias.data.readers.split_names import UNLABELLED, split_in
from raydebias.data.readers.tables import SUFFIXES, read_rows
from raydebias.errors import InputError


def list_label_folder(folder: Path, tables: list[Path], spec: DataSpec) -> Listing:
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
    # Studies of format 1 pooled such folders and cut their own splits, and keep them.
    return replace(_split_by_folder(listing, folder) if spec.split_rule == "hash" else listing, notes=tuple(notes))


def not_read(path: Path) -> str:
    return f"{path} is not read. If it holds splits or labels, copy them into a label file."


def repeats_classes(tables: list[Path], classes: set[str], spec: DataSpec) -> bool:
    """Whether none of the tables has a label column, and each has another that only repeats these classes."""
    for path in tables:
        if path.suffix.lower() not in SUFFIXES or _has_label_column(path, spec):
            return False
        rows = [row for _, row in itertools.islice(read_rows(path), 1, 500)]
        if not any({*map(clean, column)} <= classes for column in zip(*rows, strict=False)):
            return False
    return True


def _choose(folder: Path, splits: dict[Path, str], spec: DataSpec) -> list[Path]:
    found = [path for path in splits if _has_label_column(path, spec)]
    if not found:  # They may have a column for each class. If not, reading the first names the fault.
        found = sorted(splits, key=lambda path: (splits[path] != "train", not USUAL_NAME.search(path.stem)))
        found = [path for path in found if {*_header(path)} == {*_header(found[0])}]
    found = [path for path in found if splits[path] != UNLABELLED] or found
    largest = max(found, key=lambda path: path.stat().st_size)
    at_top, of_splits = [path for path in found if path.parent == folder], [path for path in found if splits[path]]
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


def _has_label_column(path: Path, spec: DataSpec) -> bool:
    header = _header(path)
    plain = DataSpec(path_column=spec.path_column, label_column=spec.label_column)
    try:
        return "label" in find_columns(header, plain, path, True, **published_names(header))
    except InputError:
        return False


def _split_by_folder(listing: Listing, folder: Path) -> Listing:
    """Where the table has no splits, and all its images lie in folders that are named for several."""
    tops = (file.relative_to(folder).parts[:-1] if file.is_relative_to(folder) else () for file in listing.files)
    splits = [split_in(parts[0]) if parts else "" for parts in tops]
    if any(item.split for item in listing.items) or not {"train"} < {*splits} <= {"train", "val", "test"}:
        return listing
    if len({*zip(splits, (item.label for item in listing.items), strict=True)}) == len({*splits}):
        return listing  # Those are class folders, such as freight_train and test_tube.
    return replace(
        listing, items=[item._replace(split=split) for item, split in zip(listing.items, splits, strict=True)]
    )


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
