"""What a user adds to the data in lists of their own: corrections, target images and descriptions."""

import dataclasses
import difflib
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError, suggest
from raydebias.images.decoding.pictures import image_files
from raydebias.images.readers.class_folders import list_class_folders
from raydebias.images.readers.columns import header_fault
from raydebias.images.readers.ids import with_ids_like
from raydebias.images.readers.tables import read_rows
from raydebias.images.table import Images, Item, clean, refuse
from raydebias.store.tables import unguarded

Change = dict[str, str]  # The cells of a row that are filled, by column.

MAX_ROWS = 500_000
MOST_DESCRIPTIONS = 10  # Of one class.
CHANGES = ("label", "bias", "exclude", "confirm")
COLUMNS = ("path", *CHANGES)
_YES_OR_NO = ("exclude", "confirm")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), "yes") | dict.fromkeys(("0", "false", "no", "n"), "no")
# The other columns of the lists that raydebias writes.
_LISTED = ("split", "group", "prediction", "confidence", "heat_map", "unfamiliar")
# A column with one of these words, or one spelt nearly so, was meant to change something.
_LOOK_ALIKES = {
    "label": ("label", "class", "category", "target", "corrected"),
    "bias": ("bias", "shortcut"),
    "exclude": (
        "exclude",
        "exclusion",
        "drop",
        "remove",
        "delete",
        "skip",
        "ignore",
        "omit",
        "discard",
        "keep",
        "include",
    ),
    "confirm": ("confirm", "confirmation", "checked", "verified", "approved", "ok"),
}
# Unless it has one of these, as `old label` and `exclude_reason` do.
_REMARKS = re.compile(r"old|orig(inal)?|prev(ious)?|predicted|(note|comment|reason|remark)s?|by|date")
# With fewer, one image would decide a search.
FEWEST = 10


def corrected(images: Images, path: Path, resumed: bool = False) -> Images:
    header, rows = _read(path)
    if not resumed:
        _refuse_look_alikes(path, header)
    changes = _changes(images, path, header, rows)
    kept = [changes.get(row, {}).get("exclude") != "yes" for row in range(len(images.items))]
    items = [_changed(item, changes[row]) if row in changes else item for row, item in enumerate(images.items)]
    applied = {images.items[row].name: change for row, change in changes.items()}
    before = {item.name: (item.label, item.bias) for item in images.items if item.name in applied}
    notes = (*images.notes, _describe(images.items, changes, header))
    return dataclasses.replace(images, items=items, corrections=applied, uncorrected=before, notes=notes).keeping(kept)


def _changed(item: Item, change: Change) -> Item:
    # The audit's lists repeat every label, and a bias value says nothing about one: neither confirms it.
    label = change.get("label", item.label)
    checked = item.checked or label != item.label or change.get("confirm") == "yes"
    return item._replace(label=label, bias=change.get("bias", item.bias), checked=checked)


def _describe(items: list[Item], changes: dict[int, Change], header: list[str]) -> str:
    counts = dict.fromkeys(("labels changed", "labels confirmed", "bias values", "images excluded"), 0)
    for row, change in changes.items():
        if change.get("exclude") == "yes":
            counts["images excluded"] += 1
            continue
        if change.get("label", items[row].label) != items[row].label:
            counts["labels changed"] += 1
        elif change.get("confirm") == "yes":
            counts["labels confirmed"] += 1
        if "bias" in change:
            counts["bias values"] += 1
    total = sum(counts.values())
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)
    noun = "correction" if total == 1 else "corrections"
    note = f"Applied {total:,} {noun} ({kinds or 'the file changes nothing'})."
    unread = [name for name in header if name and name.casefold() not in (*COLUMNS, *_LISTED)]
    if unread:
        note += f" These columns of the corrections are not read: {', '.join(unread)[:200]}."
    return note


def _read(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the other rows with their lines."""
    try:
        lines = read_rows(path, any_length=True)  # Corrections have a lower limit of their own.
        _, names = next(lines)
        header = [clean(name) for name in names]
        _check_header(path, header)
        rows = list(itertools.islice(lines, MAX_ROWS + 1))
    except OSError as error:
        raise InputError(f"Cannot read data.corrections, {path}: {error.strerror}.") from None
    if len(rows) > MAX_ROWS:
        raise InputError(
            f"{path} has more than {MAX_ROWS:,} rows, which is the limit for corrections. "
            "Keep the rows that change something, or make the changes in your label file."
        )
    return header, rows


def _refuse_look_alikes(path: Path, header: list[str]) -> None:
    meant = {name: _meant_as(name) for name in header if name.casefold() not in (*COLUMNS, *_LISTED)}
    refuse(
        f"{path} has columns that look like corrections, but would not be applied:",
        [f"'{name}': did you mean '{column}'?" for name, column in meant.items() if column],
        "The columns are path, label, bias, exclude and confirm. Rename yours to one of them, or delete it.",
    )


def _check_header(path: Path, header: list[str]) -> None:
    known = [name.casefold() for name in header if name.casefold() in COLUMNS]
    if "path" in known and len(known) == 1:  # The likely cause says more.
        _refuse_look_alikes(path, header)
    if "path" not in known or len(known) < 2 or len(set(known)) < len(known):
        raise InputError(
            f"{path} needs a header with path and any of label, bias, exclude and confirm, each once. "
            f"Its first row, where no title may stand, has: {', '.join(header)[:200]}"
        )


def _meant_as(name: str) -> str | None:
    """The column for which an unknown one seems to stand."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100])
    words = re.findall(r"[^\W\d_]+", spaced.casefold())
    if any(_REMARKS.fullmatch(word) or word in _LISTED for word in words):
        return None
    for column, alike in _LOOK_ALIKES.items():
        for word in words:
            if column in word or difflib.get_close_matches(word, alike, n=1, cutoff=0.75):
                return column
    return None


def _changes(images: Images, path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> dict[int, Change]:
    """For each row of the table that has any."""
    names = [name.casefold() for name in header]
    places = Places(images)
    classes = {item.label for item in images.items} - {""}
    changes: dict[int, Change] = defaultdict(dict)
    faults = []
    for line, row in rows:
        cells = {name: clean(unguarded(cell)) for name, cell in zip(names, row, strict=False) if name in COLUMNS}
        name = cells.pop("path", "")
        change = _change(cells)
        if any(row[len(header) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
            continue
        if not change:
            continue
        found = places.find(name)
        fault = _fault(name, change, len(found), classes)
        if fault:
            faults.append(f"line {line}: {fault}")
            continue
        for at, (key, value) in itertools.product(found[0], change.items()):
            # A line that is added below an audit's list overrules the label that the list only repeats.
            if key == "label" and changes[at].get(key) == images.items[at].label:
                del changes[at][key]
            earlier = changes[at].setdefault(key, value)
            if earlier != value:
                faults.append(f"line {line}: an earlier line gives {name} the {key} '{earlier}'")
    refuse(f"{path} has rows that cannot be used:", faults)
    return dict(changes)


def _change(cells: dict[str, str]) -> Change:
    change = {column: cell for column, cell in cells.items() if cell}
    for column in _YES_OR_NO:
        if column in change:
            change[column] = _FLAGS.get(change[column].casefold(), change[column])
    return change


def _fault(name: str, change: Change, found: int, classes: set[str]) -> str | None:
    if not found:
        return f"the data has no image '{name}'; write paths as to-mark.csv does"
    if found > 1:
        return f"several images have a path that ends in '{name}'; write paths as to-mark.csv does"
    if "label" in change and change["label"] not in classes:
        return f"'{change['label']}' is no class. {suggest(change['label'], sorted(classes))[:200]}"
    for column in _YES_OR_NO:
        if change.get(column, "no") not in ("yes", "no"):
            return f"{column} is yes or no, not '{change[column]}'"
    return None


def _spelled(name: str) -> str:
    return os.path.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").strip())


class Places:
    """An image goes by its name in the data, or by its file's whole path, as `predict` writes it.

    A name that is an absolute path may be cut to its last parts, as on the audit's page. With `any_ending`, any may.
    """

    def __init__(self, images: Images, any_ending: bool = False) -> None:
        self._rows = defaultdict(list)
        self._shortened = set()
        has_files = len(images.files) in (len(images.items), len(images.items) + len(images.left_out))
        files = images.pictures() if has_files else [None] * len(images.items)
        for row, (item, file) in enumerate(zip(images.items, files, strict=True)):
            name = _spelled(item.name)
            whole = _spelled(str(file) if isinstance(file, Path) else item.name)
            for known in {name, whole}:
                self._rows[known].append(row)
            if any_ending:
                self._shortened.add(whole)
            elif name.startswith("/"):
                self._shortened.add(name)
        self._by_ending: dict[int, dict[str, list[str]]] = {}

    def find(self, name: str) -> list[list[int]]:
        """The rows of up to two images that fit."""
        name = _spelled(name)
        if name in self._rows:
            return [self._rows[name]]
        fitting = self._endings(name.count("/") + 1).get(name, [])
        return [self._rows[whole] for whole in fitting[:2]]

    def _endings(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._by_ending:
            self._by_ending[depth] = defaultdict(list)
            for whole in self._shortened:
                self._by_ending[depth]["/".join(whole.split("/")[-depth:])].append(whole)
        return self._by_ending[depth]


def with_target_images(images: Images, spec: DataSpec, resumed: bool) -> Images:
    path = Path(str(spec.target_images))
    try:
        given, columns = (_in_folders(path), ()) if path.is_dir() else _in_table(path)
    except OSError as error:
        raise InputError(f"Cannot read data.target_images, {path}: {error.strerror}.") from None
    _check_labels(given, {item.label for item in images.items} - {""}, path)
    if len({item.label for item in given}) < 2 and not resumed:
        raise InputError(
            f"data.target_images: all the labels in {path} are '{given[0].label}', so they cannot show how the "
            "classes differ at the new site. Label more images, until other classes are among them."
        )
    files = [Path(item.name) for item in given]
    new = with_ids_like(replace(Images.of_files(given, files), extra_columns=columns), images)
    blank_cells = ("",) * len(images.extra_columns)
    # They look unlike the others, which must not make their labels suspect.
    items = [item._replace(split="train", checked=True, extra=blank_cells, target=True) for item in new.items]
    notes = [f"{len(items):,} labelled images from where the model will be used are added to the training images."]
    groups = {item.group for item in items} - {""}
    if groups:
        notes.append(f"Target images that share an id stay in one fold ({len(groups):,} ids).")
    elif any(item.group for item in images.items):
        notes.append(
            "Your data has ids, and the target images have none. If several of them share a patient or the like, the "
            "figure for the new site is too high: give them ids as the data has its own."
        )
    return replace(images + Images.of_files(items, files), files=[*images.files, *files]).with_notes(*notes)


def _in_folders(path: Path) -> list[Item]:
    listed = list_class_folders(path, image_files(path), "class_folders")
    return [Item(str(file), item.label) for item, file in zip(listed.items, listed.files, strict=True)]


def _in_table(path: Path) -> tuple[list[Item], tuple[str, ...]]:
    """Also its other columns. A path must lead to its file: a search by name could find one of the data's own."""
    (_, header), *rows = read_rows(path)
    names = [clean(name).casefold() for name in header]
    if names.count("path") != 1 or names.count("label") != 1:
        raise InputError(
            f"data.target_images: {path} needs a header with the columns path and label, each once. "
            f"Its first row has: {', '.join(header)[:200]}"
        )
    others = tuple(name for name in header if clean(name).casefold() not in ("path", "label"))
    items = []
    faults = []
    for line, row in rows:
        cells = {name: unguarded(cell) for name, cell in zip(names, row, strict=False)}
        label = clean(cells.get("label"))
        file = os.path.normpath(path.parent / cells.get("path", "").replace("\\", "/"))
        if any(row[len(names) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
        elif label and not Path(file).is_file():
            faults.append(f"line {line}: there is no file {file}")
        elif label:
            extra = tuple(cells.get(clean(name).casefold(), "") for name in others)
            items.append(Item(file, label, extra=extra, line=line))
    refuse(f"{path} has rows that cannot be used:", faults, "A path is whole, or starts from that file's folder.")
    return items, others


def _check_labels(items: list[Item], classes: set[str], path: Path) -> None:
    faults = []
    for item in items:
        if item.label not in classes:
            place = f"line {item.line}" if item.line else item.name
            faults.append(f"{place}: {item.label!r} is no class. {suggest(item.label, sorted(classes))[:200]}")
    refuse(f"{path} has labels that the data lacks:", faults)
    check_enough(len(items), path, classes)


def check_enough(count: int, path: object, classes: Iterable[str]) -> None:
    if count < FEWEST:
        raise InputError(
            f"data.target_images: {path} has labels for {count} images that can be used, and a search needs {FEWEST} "
            f"different ones to select on. Give more of them a label: {', '.join(sorted(classes))[:200]}."
        )


def read_descriptions(path: Path, classes: list[str]) -> dict[str, list[str]]:
    """A class may have several, or none."""
    try:
        (_, header), *rows = read_rows(path)
    except OSError as error:
        raise InputError(f"Cannot read the descriptions, {path}: {error.strerror}.") from None
    names = [clean(name).casefold() for name in header]
    if names.count("label") != 1 or names.count("description") != 1:
        raise header_fault(path, "it needs the columns label and description, each once", header)
    found: dict[str, list[str]] = defaultdict(list)
    faults = []
    for line, row in rows:
        cells = {name: clean(unguarded(cell)) for name, cell in zip(names, row, strict=False)}
        label = cells.get("label", "")
        if any(row[len(names) :]):
            faults.append(f"line {line}: more cells than the header has; put quotes around a cell with a separator")
        elif label not in classes:
            faults.append(f"line {line}: '{label[:100]}' is no class. {suggest(label, classes)[:200]}")
        elif len(found[label]) == MOST_DESCRIPTIONS:
            faults.append(f"line {line}: '{label}' has more than {MOST_DESCRIPTIONS} descriptions")
        elif cells.get("description"):
            found[label].append(" ".join(cells["description"].split()))
    refuse(f"{path} has rows that cannot be used:", faults)
    if not any(found.values()):
        raise InputError(f"{path} describes no class. Under its header, write rows such as: {classes[0]},a few words")
    return dict(found)
