"""The splits that a user's data has outside its label file's columns: in further tables, folders and lists."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec, is_none
from raydebias.errors import InputError
from raydebias.images.readers.label_folder import not_read, with_held_out_tables
from raydebias.images.readers.split_files import ADVICE, files_near, with_found_files, with_named_file
from raydebias.images.readers.split_names import (
    HELD_OUT,
    UNLABELLED,
    exact_split,
    listed_split,
    most_held_out,
    refuse_unread_columns,
    split_in,
    words_in,
)
from raydebias.images.table import LEFT_OUT, Images, clean

# The lists for such a folder lie beside it.
IMAGES_ALONE = re.compile(r"(jpeg)?_?(images|imgs?)", re.IGNORECASE)
# A folder's names below the one that all images share, and the label of some images in it.
Place = tuple[tuple[str, ...], str]


def named_split_file(spec: DataSpec) -> Path | None:
    return Path(spec.split_file) if spec.split_file and not is_none(spec.split_file) else None


def with_user_splits(images: Images, source: Path, spec: DataSpec, to_train: bool) -> Images:
    """Data that is only scored gets no images from other tables, and no splits are cut from it."""
    named = named_split_file(spec)
    if not images.items or not (spec.find_splits or named):
        return images
    folder = source if source.is_dir() else source.parent
    files = images.picture_files()
    of_one_split = source.is_file() and listed_split(source.stem) in HELD_OUT
    near = []
    if not spec.split_file and _lacks_a_split(images) and (to_train or not of_one_split):
        near = _second_files(images, files, source, spec)
    if to_train and near and len(images.tables) == 1 and files:
        try:
            images = with_held_out_tables(images, folder, near, spec)
        except InputError as error:
            raise InputError(f"{error}\n{ADVICE}") from None
        files = images.picture_files()
    if files:
        images = with_folder_splits(images, files)
    if named:
        images = with_named_file(images, files, named, spec)
    elif near and _lacks_a_split(images):
        unread = [path for path in near if path not in images.tables]
        found = with_found_files(images, files, unread, spec)
        # A list may only repeat that all of val.csv is held out, though the user asks to train on it.
        if not of_one_split or any(item.split in ("", "train") for item in found.items):
            images = found
    if to_train and not spec.split_column and not any(item.split in HELD_OUT for item in images.items):
        where = images.tables[0] if images.tables else source
        refuse_unread_columns(images, where)
    outdated = {not_read(path.relative_to(folder)) for path in images.tables if path.is_relative_to(folder)}
    return replace(images, notes=tuple(note for note in images.notes if note not in outdated))


def with_one_kind_held_out(images: Images, spec: DataSpec) -> Images:
    """WILDS has id_test beside test. Pooled, they give a figure that is true of neither."""
    if spec.held_out == "all":
        return images
    wanted = {tuple(words_in(name)) for name in (spec.held_out or "").split(",")}
    present = {tuple(words_in(name)) for name in {item.split_name for item in images.items}}
    if spec.held_out and not wanted <= present:
        raise InputError(f"data.held_out: {spec.source} has no split of each of these names: {spec.held_out}")
    others = set()
    notes = []
    for split in HELD_OUT:
        pairs = {(item.split_name, item.label) for item in images.items if item.split == split}
        names = {name for name, label in pairs if split_in(name) and label.casefold() not in words_in(name)}
        if len({tuple(words_in(name)) for name in names}) < 2:
            continue
        chosen = {name for name in names if tuple(words_in(name)) in wanted} or set(filter(exact_split, names))
        if not chosen:
            raise InputError(
                f"{spec.source} has several kinds of {split} split: {', '.join(sorted(names))}. "
                f"Choose one, as in --set data.held_out={min(names)}, or pool them with data.held_out=all"
            )
        if names - chosen:
            others |= names - chosen
            notes.append(
                f"The {split} split is {', '.join(sorted(chosen))}, without {', '.join(sorted(names - chosen))}. "
                f"To use that instead: --set data.held_out={min(names - chosen)}"
            )
    if not others:
        return images
    items = [item._replace(split=LEFT_OUT) if item.split_name in others else item for item in images.items]
    return replace(images, items=items, notes=(*images.notes, *notes))


def without_left_out(images: Images) -> Images:
    kept = [item.split != LEFT_OUT for item in images.items]
    if all(kept):
        return images
    note = f"Images that are in none of your splits are left out: {kept.count(False):,}."
    return images.keeping(kept).with_notes(note)


def _lacks_a_split(images: Images) -> bool:
    return not {item.split for item in images.items} >= set(HELD_OUT)


def _second_files(images: Images, files: list[Path], source: Path, spec: DataSpec) -> list[Path]:
    if source.is_dir():
        shared = shared_folder(files) if files else source
        folders = _down_to(source, shared)
        folders += [table.parent for table in images.tables]
        if IMAGES_ALONE.fullmatch(source.name):
            folders.append(source.parent)
    else:
        home = Path(os.path.abspath(source.parent))  # noqa: PTH100 (links stay as they are in the images' paths)
        shared = shared_folder(files) if files else home
        # Any higher, the folder that they share is no longer the dataset's own.
        top = next((folder for folder in (home, *home.parents[:2]) if shared.is_relative_to(folder)), home)
        folders = [home, *_down_to(top, shared)]
    read = {os.path.realpath(path) for path in (source, *images.tables, spec.corrections or source)}
    return [path for path in files_near(folders) if os.path.realpath(path) not in read]


def _down_to(top: Path, images: Path) -> list[Path]:
    """An unpacked archive has its lists some folders down."""
    below = [folder for folder in (images, *images.parents) if top in folder.parents]
    return [top, *below]


def shared_folder(files: list[Path]) -> Path:
    """The deepest one that holds them all."""
    folders = set(map(os.path.dirname, files))
    return Path(os.path.commonpath(list(map(os.path.abspath, folders))))


def with_folder_splits(images: Images, files: list[Path]) -> Images:
    """`files` has each item's. Items that have a split keep it."""
    if all(item.split for item in images.items):
        return images
    folders = [os.path.dirname(file) for file in files]  # noqa: PTH120 (a Path for each of a million is slow)
    root = shared_folder(files)
    parts = {folder: Path(os.path.relpath(folder, root)).parts for folder in set(folders)}
    places = [(parts[folder], item.label) for folder, item in zip(folders, images.items, strict=True)]
    splits = _splits(Counter(places))
    pairs = list(zip(images.items, places, strict=True))
    moved = {splits[place]: place for item, place in reversed(pairs) if not item.split and splits.get(place)}
    if not moved:
        return images
    named = {place: next(filter(split_in, place[0]), "") for place in splits}
    items = [item if item.split else item._replace(split=splits[at], split_name=named[at]) for item, at in pairs]
    examples = ", ".join(f"{'/'.join(moved[split][0])}/ is {split}" for split in HELD_OUT if split in moved)
    notes = images.notes
    if examples:
        notes += (f"The splits are read from the images' folders: {examples}.",)
    return replace(images, items=items, notes=notes)


def _splits(counts: Counter[Place]) -> dict[Place, str]:
    """Empty where the folders are no splits."""
    names = _without_classes(list(counts))
    by_level = _by_level(names)
    splits = by_level or {place: _deep_split(parts) for place, parts in names.items()}
    held_out = {label for (_, label), split in splits.items() if split in HELD_OUT}
    trained = {label for (_, label), split in splits.items() if split not in HELD_OUT}
    if by_level:
        # Otherwise they are classes, such as freight_train and test_tube.
        return splits if held_out & trained or len(trained) > 1 else {}
    held_out_count = sum(counts[place] for place, split in splits.items() if split in HELD_OUT)
    minority = 2 * held_out_count <= counts.total()
    return splits if held_out & trained and (minority or "train" in splits.values()) else {}


def _without_classes(places: list[Place]) -> dict[Place, tuple[str, ...]]:
    """Where every class has a folder of its name, that is no split, though the class be `train`."""
    names = {place: tuple(map(clean, place[0])) for place in places}
    if not all(label in parts for (_, label), parts in names.items() if label):
        return names
    for place, parts in names.items():
        _, label = place
        if label:
            at = len(parts) - 1 - parts[::-1].index(label)
            names[place] = parts[:at] + parts[at + 1 :]
    return names


def _by_level(names: dict[Place, tuple[str, ...]]) -> dict[Place, str]:
    """By the first depth at which every folder is a split, and some but not all are for training."""
    for depth in range(min(map(len, names.values()))):
        splits = {place: split_in(parts[depth]) for place, parts in names.items()}
        if all(splits.values()) and "train" in splits.values() and set(splits.values()) & set(HELD_OUT):
            for place, split in splits.items():
                if split == UNLABELLED:
                    splits[place] = ""
                elif split == "train" and "val" in map(exact_split, names[place][depth + 1 :]):
                    splits[place] = "val"
            return splits
    return {}


def _deep_split(parts: tuple[str, ...]) -> str:
    return most_held_out(map(exact_split, parts)) or most_held_out(map(split_in, parts))
