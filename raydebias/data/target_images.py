"""`data.target_images`: labelled images from where the model will be used. They train, and a search selects on them."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, Item, clean, refuse
from raydebias.data.pictures import image_files
from raydebias.data.readers.class_folders import list_class_folders
from raydebias.data.readers.tables import read_rows
from raydebias.data.readers.ties import known_id, possible_ids
from raydebias.errors import InputError, suggest
from raydebias.store.tables import unguarded

# With fewer, one image would decide a search.
FEWEST = 10


def with_target_images(listing: Images, spec: DataSpec) -> Images:
    path = Path(str(spec.target_images))
    try:
        given = _in_folders(path) if path.is_dir() else _in_table(path, listing.id_columns)
    except OSError as error:
        raise InputError(f"Cannot read data.target_images, {path}: {error.strerror}.") from None
    _check_labels(given, {item.label for item in listing.items} - {""}, path)
    files = [Path(item.name) for item in given]
    columns = () if path.is_dir() else listing.id_columns
    keys = possible_ids(replace(Images.of_files(given, files), extra_columns=columns), spec.group_column or "")
    groups = {key: item.group for item in listing.items for key in item.ids}
    blank_cells = ("",) * len(listing.extra_columns)
    items = []
    for item, own in zip(given, keys, strict=True):
        ids = tuple(sorted(own & groups.keys()))
        group = groups[ids[0]] if ids else next(filter(None, map(known_id, item.extra)), "")
        # They look unlike the others, which must not make their labels suspect.
        items.append(item._replace(split="train", checked=True, extra=blank_cells, target=True, group=group, ids=ids))
    note = f"{len(items):,} labelled images from where the model will be used are added to the training images."
    return replace(listing + Images.of_files(items, files), files=[*listing.files, *files]).with_notes(note)


def _in_folders(path: Path) -> list[Item]:
    listed = list_class_folders(path, image_files(path), "class_folders")
    return [Item(str(file), item.label) for item, file in zip(listed.items, listed.files, strict=True)]


def _in_table(path: Path, id_columns: tuple[str, ...]) -> list[Item]:
    """A path must lead to its file. Seeking one by its name could find another image, such as one of the data's own."""
    (_, header), *rows = read_rows(path)
    names = [clean(name).casefold() for name in header]
    if names.count("path") != 1 or names.count("label") != 1:
        raise InputError(
            f"data.target_images: {path} needs a header with the columns path and label, each once. "
            f"Its first row has: {', '.join(header)[:200]}"
        )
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
            ids = tuple(cells.get(clean(name).casefold(), "") for name in id_columns)
            items.append(Item(file, label, extra=ids, line=line))
    refuse(f"{path} has rows that cannot be used:", faults, "A path is whole, or starts from that file's folder.")
    return items


def _check_labels(items: list[Item], classes: set[str], path: Path) -> None:
    faults = []
    for item in items:
        if item.label not in classes:
            place = f"line {item.line}" if item.line else item.name
            faults.append(f"{place}: '{item.label}' is no class. {suggest(item.label, sorted(classes))[:200]}")
    refuse(f"{path} has labels that the data lacks:", faults)
    check_enough(len(items), path, classes)


def check_enough(count: int, path: object, classes: Iterable[str]) -> None:
    if count < FEWEST:
        raise InputError(
            f"data.target_images: {path} has labels for {count} images that can be used, and a search needs {FEWEST} "
            f"different ones to select on. Give more of them a label: {', '.join(sorted(classes))[:200]}."
        )
