"""`data.corrections`: changes to labels and bias values, and images to leave out, applied to a listing."""

import dataclasses
import itertools
import os
import unicodedata
from collections import defaultdict
from pathlib import Path

from raydebias.data.listing import Item, Listing, clean, refuse
from raydebias.data.readers.tables import read_rows
from raydebias.errors import InputError, suggest
from raydebias.store.tables import unguarded

CHANGES = ("label", "bias", "exclude")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), "yes") | dict.fromkeys(("0", "false", "no", "n"), "no")


def corrected(listing: Listing, path: Path) -> Listing:
    changes = read_corrections(listing, path)
    kept = [changes.get(row, {}).get("exclude") != "yes" for row in range(len(listing.items))]
    items = [_changed(item, changes.get(row, {})) for row, item in enumerate(listing.items)]
    applied = {listing.items[row].name: change for row, change in changes.items()}
    return dataclasses.replace(listing, items=items, corrections=applied).where(kept)


def _changed(item: Item, change: dict[str, str]) -> Item:
    # to-mark.csv repeats every label, so an unchanged one shows a person's look only beside a bias value.
    checked = "bias" in change or change.get("label", item.label) != item.label
    return item._replace(label=change.get("label", item.label), bias=change.get("bias", item.bias), checked=checked)


def read_corrections(listing: Listing, path: Path) -> dict[int, dict[str, str]]:
    """The cells that are filled, for each row of the listing that has any."""
    try:
        (_, header), *rows = read_rows(path)
    except OSError as error:
        raise InputError(f"Cannot read data.corrections, {path}: {error.strerror}.") from None
    names = [clean(name).casefold() for name in header]
    known = [name for name in names if name in ("path", *CHANGES)]
    if "path" not in known or len(known) < 2 or len(set(known)) < len(known):
        raise InputError(
            f"{path} needs a header with path and any of label, bias and exclude, each once. "
            f"Its first row, where no title may stand, has: {', '.join(header)[:200]}"
        )
    places, classes = _places(listing), {item.label for item in listing.items} - {""}
    changes: dict[int, dict[str, str]] = defaultdict(dict)
    faults = []
    for line, row in rows:
        cells = {name: clean(unguarded(cell)) for name, cell in zip(names, row, strict=False) if name in known}
        name = cells.pop("path", "")
        change = {
            key: _FLAGS.get(cell.casefold(), cell) if key == "exclude" else cell for key, cell in cells.items() if cell
        }
        if any(row[len(header) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
        elif change and (fault := _fault(name, change, _spelled(name) in places, classes)):
            faults.append(f"line {line}: {fault}")
        elif change:
            for at, (key, value) in itertools.product(places[_spelled(name)], change.items()):
                if changes[at].setdefault(key, value) != value:
                    faults.append(f"line {line}: an earlier line gives {name} the {key} '{changes[at][key]}'")
    refuse(f"{path} has rows that cannot be used:", faults)
    return dict(changes)


def _fault(name: str, change: dict[str, str], found: bool, classes: set[str]) -> str | None:
    if not found:
        return f"the data has no image '{name}'; write paths as to-mark.csv does"
    if "label" in change and change["label"] not in classes:
        return f"'{change['label']}' is no class. {suggest(change['label'], sorted(classes))[:200]}"
    if change.get("exclude", "no") not in ("yes", "no"):
        return f"exclude is yes or no, not '{change['exclude']}'"
    return None


def _spelled(name: str) -> str:
    return os.path.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").strip())


def _places(listing: Listing) -> dict[str, list[int]]:
    """The rows that each name stands for. A file's whole path serves too, as `predict` writes it."""
    places = defaultdict(list)
    files = listing.files if len(listing.files) == len(listing.items) else [None] * len(listing.items)
    for row, (item, file) in enumerate(zip(listing.items, files, strict=True)):
        for name in {_spelled(item.name), _spelled(str(file or item.name))}:
            places[name].append(row)
    return places
