"""Splits that the images' folders give, at any depth, where nothing else does."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from raydebias.data.listing import Listing, clean
from raydebias.data.readers.split_names import HELD_OUT, UNLABELLED, exact_split, most_held_out, split_in

# A folder's names below the one that all images share, and the label of some images in it.
Place = tuple[tuple[str, ...], str]


def shared_folder(files: list[Path]) -> Path:
    """The deepest one that holds them all."""
    folders = set(map(os.path.dirname, files))
    return Path(os.path.commonpath(list(map(os.path.abspath, folders))))


def with_folder_splits(listing: Listing, files: list[Path]) -> Listing:
    """`files` has each item's. Items that have a split keep it."""
    if all(item.split for item in listing.items):
        return listing
    folders = [os.path.dirname(file) for file in files]  # noqa: PTH120 (a Path for each of a million is slow)
    root = shared_folder(files)
    parts = {folder: Path(os.path.relpath(folder, root)).parts for folder in set(folders)}
    places = [(parts[folder], item.label) for folder, item in zip(folders, listing.items, strict=True)]
    splits = _splits(Counter(places))
    pairs = list(zip(listing.items, places, strict=True))
    moved = {splits[place]: place for item, place in reversed(pairs) if not item.split and splits.get(place)}
    if not moved:
        return listing
    named = {place: next(filter(split_in, place[0]), "") for place in splits}
    items = [item if item.split else item._replace(split=splits[at], split_name=named[at]) for item, at in pairs]
    examples = ", ".join(f"{'/'.join(moved[split][0])}/ is {split}" for split in HELD_OUT if split in moved)
    notes = listing.notes
    if examples:
        notes += (f"The splits are read from the images' folders: {examples}.",)
    return replace(listing, items=items, notes=notes)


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
