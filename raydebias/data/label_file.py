"""A CSV of paths and labels: a user's own, Waterbirds' or SubpopBench's."""

import csv
import io
import re
from pathlib import Path

from raydebias.data.listing import SPLIT_VALUES, Item, Listing, clean, find_columns, refuse, row_fault
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec
from raydebias.store.layout import HARD_IMAGES

SUFFIXES = (".csv", ".tsv")
_PUBLISHED = (
    {"path": "img_filename", "label": "y", "split": "split", "bias": "place"},
    {"path": "filename", "label": "y", "split": "split", "bias": "a"},
)


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, each with its line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        first = next((line for line in text.split("\n") if line.strip(',;\t| "')), "")
        # The most frequent only, since a column's name may hold another, as in `path;label;weight, kg`.
        separator = csv.Sniffer().sniff(first, max(",;\t|", key=first.count)).delimiter
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error:
        raise InputError(f"{path} must start with a header such as path,label, with no title above it.") from None
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: the quotes do not match ({error}).") from None


def _columns(header: list[str], spec: DataSpec, path: Path) -> tuple[dict[str, int], bool]:
    names = {name.casefold() for name in header}
    published = next((columns for columns in _PUBLISHED if names >= set(columns.values())), {})
    return find_columns(header, spec, path, **published), bool(published)


def is_label_file(path: Path, spec: DataSpec) -> bool:
    """Whether it is meant as one. If it is faulty, reading it then names the fault."""
    with path.open("rb") as file:
        lines = file.read(4096).replace(b"\0", b"").lower().splitlines()[:10]
    own = {"path": spec.path_column or "path", "label": spec.label_column or "label"}
    return path.name != HARD_IMAGES and any(
        all(re.search(rb"(?<!\w)%b(?!\w)" % re.escape(name.lower().encode()), line) for name in columns.values())
        for columns in (own, *_PUBLISHED)
        for line in lines
    )


def list_label_file(path: Path, spec: DataSpec) -> Listing:
    (_, header), *rows = _rows(path)
    columns, published = _columns(header, spec, path)
    base = Path(spec.image_folder) if spec.image_folder else path.parent
    items, files, faults = [], [], []
    for line, row in rows:
        cells = {role: row[column] if column < len(row) else "" for role, column in columns.items()}
        name, label = cells["path"].replace("\\", "/"), clean(cells["label"])
        if any(row[len(header) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
        elif fault := row_fault(label, cells.get("split")) or ("no path" if not name else None):
            faults.append(f"line {line}: {fault}")
        else:
            split = SPLIT_VALUES.get(cells.get("split", "").casefold(), "")
            items.append(Item(name, label, split, clean(cells.get("bias")), clean(cells.get("group"))))
            files.append(base / (Path(name).expanduser() if name.startswith("~/") else name))
    refuse(f"{path} has rows that cannot be used:", faults)
    metrics = ("test_weighted_accuracy", "test_worst_group_accuracy") if published else ()
    return Listing.of_files(items, files, *metrics)
