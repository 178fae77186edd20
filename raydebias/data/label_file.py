"""A CSV of paths and labels: a user's own, Waterbirds' or SubpopBench's."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path

from raydebias.data.listing import SPLIT_VALUES, Item, Listing, clean, find_columns, refuse, row_fault
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec

SUFFIXES = (".csv", ".tsv")
_PUBLISHED = (
    {"path": "img_filename", "label": "y", "split": "split", "bias": "place"},
    {"path": "filename", "label": "y", "split": "split", "bias": "a"},
)


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, each with its line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        first = next((line for line in text.split("\n") if line.strip(',;\t| "')), "")
        # The most frequent only, since a column's name may hold another, as in `path;label;weight, kg`.
        separator = csv.Sniffer().sniff(first, max(",;\t|", key=first.count)).delimiter
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error:
        if first.strip(' "').casefold() != "path":  # Paths alone, to predict, need no separator.
            raise InputError(f"{path} must start with a header such as path,label, with no title above it.") from None
        separator = ","
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: the quotes do not match ({error}).") from None


def _columns(header: list[str], spec: DataSpec, path: Path, labelled: bool) -> tuple[dict[str, int], bool]:
    names = {name.casefold() for name in header}
    published = next((columns for columns in _PUBLISHED if names >= set(columns.values())), {})
    return find_columns(header, spec, path, labelled, **published), bool(published)


def is_label_file(path: Path, spec: DataSpec) -> bool:
    """Whether it is meant as one. If it is faulty, reading it then names the fault."""
    with path.open("rb") as file:
        lines = file.read(4096).replace(b"\0", b"").lower().splitlines()[:10]
    own = {"path": spec.path_column or "path", "label": spec.label_column or "label"}
    return any(
        all(re.search(rb"(?<!\w)%b(?!\w)" % re.escape(name.lower().encode()), line) for name in columns.values())
        for columns in (own, *_PUBLISHED)
        for line in lines
    )


def list_label_file(path: Path, spec: DataSpec, labelled: bool = True) -> Listing:
    (_, header), *rows = read_rows(path)
    columns, published = _columns(header, spec, path, labelled)
    base = Path(spec.image_folder) if spec.image_folder else path.parent
    roles = {column for role, column in columns.items() if role != "group"}
    others = [column for column, name in enumerate(header) if name and column not in roles]
    items, files, faults = [], [], []
    for line, row in rows:
        cells = {role: row[column] if column < len(row) else "" for role, column in columns.items()}
        name, label = cells["path"].replace("\\", "/"), clean(cells.get("label"))
        if any(row[len(header) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
        elif fault := (labelled and row_fault(label, cells.get("split"))) or ("no path" if not name else None):
            faults.append(f"line {line}: {fault}")
        else:
            split = SPLIT_VALUES.get(cells.get("split", "").casefold(), "")
            extra = tuple(row[column] if column < len(row) else "" for column in others)
            items.append(Item(name, label, split, clean(cells.get("bias")), clean(cells.get("group")), extra=extra))
            files.append(base / (Path(name).expanduser() if name.startswith("~/") else name))
    refuse(f"{path} has rows that cannot be used:", faults)
    metrics = ("test_weighted_accuracy", "test_worst_group_accuracy") if published else ()
    return replace(Listing.of_files(items, files, *metrics), extra_columns=tuple(header[column] for column in others))
