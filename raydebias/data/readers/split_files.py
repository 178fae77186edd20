"""Finds the second files that give a listing's splits, and applies them."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import LEFT_OUT, Images
from raydebias.data.pictures import image_files, is_clutter
from raydebias.data.readers.columns import PATH_NAMES, squeezed
from raydebias.data.readers.label_search import MOST_TABLES, OPAQUE
from raydebias.data.readers.split_columns import flagged_split, names_splits
from raydebias.data.readers.split_lists import READABLE, ImageIndex, read_splits
from raydebias.data.readers.split_names import HELD_OUT, exact_split, listed_split, most_held_out, split_in, words_in
from raydebias.data.readers.tables import SUFFIXES, read_rows
from raydebias.errors import InputError
from raydebias.store.layout import is_own_file

ADVICE = (
    "Test images might train if the splits were cut anew. Name the file that has them with --set data.split_file=FILE: "
    "a CSV with path and split is always clear. To pass over such files, add --set data.split_file=none"
)
_LIST_FOLDERS = re.compile(r".*splits?|meta(data)?|.*lists?|image_?sets|annotations?|partitions?", re.IGNORECASE)
_OUTPUTS = re.compile(
    r"(train|val|test|sample)?(submission|result|predict(ed|ion)?|log|loss(es)?|history|metric|score|output)s?"
)
_UNREADABLE = (".npy", ".npz", ".pkl", ".pickle", ".parquet", ".yaml", ".yml")
Claims = dict[int, str]  # A split for some rows of a listing.


def files_near(folders: Iterable[Path]) -> list[Path]:
    """What lies in these folders, or in one of theirs that is named for holding lists."""
    found = []
    for folder in dict.fromkeys(folders):
        for path in folder.glob("*"):
            if _LIST_FOLDERS.fullmatch(path.name):
                found += [*path.glob("*"), *path.glob("*/*")]
            else:
                found.append(path)
    known = (path for path in found if path.suffix.lower() in (*READABLE, *OPAQUE, *_UNREADABLE))
    wanted = (path for path in known if not _is_output(path) and not is_clutter(path.name))
    return sorted({path for path in wanted if path.is_file() and not is_own_file(path)})


def _is_output(path: Path) -> bool:
    """As test_scores.csv is, but not blossom_test.txt or hair_loss_splits.csv."""
    words = words_in(path.stem)
    return any(map(_OUTPUTS.fullmatch, words)) and words[-1] not in ("split", "splits")


def holds_only_splits(path: Path) -> bool:
    """Such a file names the images, but is no label file."""
    if path.suffix.lower() not in SUFFIXES:
        return names_splits(path.stem)
    with contextlib.suppress(InputError):
        _, header = next(read_rows(path))
        others = [name for name in header if name and squeezed(name) not in PATH_NAMES]
        return bool(others) and all(names_splits(name) or flagged_split(name) for name in others)
    return False


def with_named_file(listing: Images, files: list[Path], place: Path, spec: DataSpec) -> Images:
    """`place` is a file, or a folder of lists. It overrules all else."""
    index = ImageIndex(listing, files)
    paths = [place]
    if place.is_dir():
        paths = list(filter(_may_hold_splits, files_near([place])))
    found = _claims_by_file(paths, index, spec)
    if not found:
        raise InputError(f"data.split_file: {place} names none of the images. It needs the columns path and split.")
    claims = _merged(found)
    items = [item._replace(split=claims.get(row, item.split)) for row, item in enumerate(listing.items)]
    return _finished(replace(listing, items=items), claims, list(found))


def with_found_files(listing: Images, files: list[Path], near: list[Path], spec: DataSpec) -> Images:
    """They only ever hold more images out. An unclear one is refused where the data has no other test split."""
    known = {item.split for item in listing.items}
    index = ImageIndex(listing, files)
    if len(near) > MOST_TABLES:  # Each image may have notes of its own.
        stems = {file.stem for file in files}
        near = [path for path in near if path.stem not in stems]
    if "test" in known:
        # Beside data that has a test split, a table under any other name is another way to split it.
        near = [path for path in near if listed_split(path.stem) or names_splits(path.stem)]
    paths = near[:MOST_TABLES]
    try:
        wanted = (path for path in paths if _may_hold_splits(path) and not _is_of_other_images(path, known))
        found = _claims_by_file(wanted, index, spec)
        found = {path: claims for path, claims in found.items() if not _trains_on_test(listing, claims)}
        claims = _merged(found)
        _check_coverage(listing, claims, list(found))
    except InputError as error:
        if "test" in known:
            return listing
        raise InputError(f"{error} {ADVICE}") from None
    items = list(listing.items)
    for row, split in claims.items():
        items[row] = items[row]._replace(split=most_held_out([items[row].split, split]) or split)
    if not any(new.split in HELD_OUT and new.split != old.split for old, new in zip(listing.items, items, strict=True)):
        return listing
    return _finished(replace(listing, items=items), claims, list(found))


def _claims_by_file(paths: Iterable[Path], index: ImageIndex, spec: DataSpec) -> dict[Path, Claims]:
    """Of the files that name any image."""
    read = {path: read_splits(path, index, spec) for path in paths}
    return {path: claims for path, claims in read.items() if claims}


def _trains_on_test(listing: Images, claims: Claims) -> bool:
    """Such a file is of another way to split the same images."""
    return any(split == "train" and listing.items[row].split == "test" for row, split in claims.items())


def _may_hold_splits(path: Path) -> bool:
    suffix = path.suffix.lower()
    if listed_split(path.stem):
        return suffix not in _UNREADABLE
    if names_splits(path.stem):
        return True
    if suffix not in SUFFIXES:
        return False
    with contextlib.suppress(InputError):
        header, *rows = (row for _, row in itertools.islice(read_rows(path), 200))
        if "prediction" in header:  # One of the audit's lists, under another name.
            return False
        named = any(squeezed(name) == "split" or flagged_split(name) for name in header)
        cells = itertools.chain.from_iterable(rows)
        return named or any(exact_split(cell) in ("train", "test") for cell in cells)
    return False


def _is_of_other_images(path: Path, known: set[str]) -> bool:
    """A competition's test images have a folder and no labels, and their ids may be those of training images."""
    split = listed_split(path.stem)
    if split not in HELD_OUT or split in known:
        return False
    folders = (folder for folder in path.parent.glob("*/") if split_in(folder.name) == split)
    return any(image_files(folder, tolerant=True) for folder in folders)


def _merged(found: dict[Path, Claims]) -> Claims:
    """Lists may overlap, as trainval.txt and val.txt do. Two accounts of one held-out split must agree."""
    accounts: dict[str, tuple[Path, set[int]]] = {}
    merged: Claims = {}
    for path, claims in found.items():
        for split in set(claims.values()) & set(HELD_OUT):
            rows = {row for row, claimed in claims.items() if claimed == split}
            other, others = accounts.setdefault(split, (path, rows))
            if rows != others:
                raise InputError(f"{other} and {path} give different {split} splits.")
        for row, split in claims.items():
            merged[row] = most_held_out([merged.get(row, ""), split]) or split
    return merged


def _unplaced(listing: Images, claims: Claims) -> list[int]:
    """Where only held-out images are listed, the rest train."""
    if "train" not in claims.values():
        return []
    return [row for row, item in enumerate(listing.items) if row not in claims and not item.split]


def _check_coverage(listing: Images, claims: Claims, paths: list[Path]) -> None:
    count = len(_unplaced(listing, claims))
    held_out = not set(claims.values()).isdisjoint(HELD_OUT)
    if count and (not held_out or 2 * count > len(listing.items)):
        raise InputError(f"{paths[0]} seems to hold splits, but gives none to {count:,} of the images.")


def _finished(listing: Images, claims: Claims, paths: list[Path]) -> Images:
    notes = [f"The splits are read from {', '.join(path.name for path in paths[:5])}."]
    items = list(listing.items)
    unplaced = _unplaced(listing, claims)
    for row in unplaced:
        items[row] = items[row]._replace(split=LEFT_OUT)
    return replace(listing, items=items, tables=(*listing.tables, *paths), notes=(*listing.notes, *notes))
