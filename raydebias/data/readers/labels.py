"""What holds for the labels of every layout: blank ones, splits that have none, ids, joined ones and look-alikes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, Item, refuse
from raydebias.data.readers.columns import several_labels
from raydebias.errors import InputError

MAX_CLASSES = 10_000


def only_labelled(listing: Images, spec: DataSpec) -> Images:
    by_split = defaultdict(set)
    for item in listing.items:
        by_split[item.split or "train"].add(item.label)
    distinct_names(set().union(*by_split.values()) - {""}, "labels")
    trained = by_split.pop("train", set()) - {""}
    notes = []
    # A competition's test split has blank labels, or one that stands for none, such as -1 or `unknown`.
    hidden = [split for split, labels in by_split.items() if trained and not labels & trained]
    for split in hidden:
        if by_split[split] == {""}:
            lack = "no labels"
        else:
            lack = f"no label that training has ({', '.join(sorted(by_split[split])[:3])})"
        notes.append(f"The {split} split has {lack}, so it is left out.")
    blank = [item for item in listing.items if not item.label and item.split not in hidden]
    if blank and not spec.skip_unlabelled:
        first = _place(blank[0])
        raise InputError(
            f"{spec.source} has blank labels, {len(blank):,} in all. The first is {first}: no label. "
            "Fill them in, or leave them out with --set data.skip_unlabelled=true"
        )
    if blank:
        notes.append(f"{len(blank):,} rows have no label, and are left out.")
    if not notes:
        return listing
    return listing.keeping([bool(item.label) and item.split not in hidden for item in listing.items]).with_notes(*notes)


def _place(item: Item) -> str:
    return f"line {item.line}" if item.line else item.name


def refuse_many_classes(labels: Sequence[str], what: str) -> None:
    count = len(set(labels) - {""})
    if len(labels) >= 10 and count > 0.9 * len(labels):
        raise InputError(
            f"{what} has {count:,} different labels for {len(labels):,} images, so those look like ids. "
            "Name the column of classes with --set data.label_column=NAME, or give a folder for each class."
        )
    if count > MAX_CLASSES:
        raise InputError(
            f"{what} has {count:,} classes, and the limit is {MAX_CLASSES:,}. Merge the rare ones or leave them out, "
            "or name another column with --set data.label_column=NAME."
        )


def refuse_joined_labels(listing: Images, where: object) -> None:
    labels = {item.label for item in listing.items}
    joined = _joined_by_bars(labels) | _made_of_classes(labels, r"[,;+&/]")
    spaced = _made_of_classes(labels, " ")
    if len(spaced) >= max(3, len(labels) / 4):  # A few are names, as `sea lion` is beside `sea` and `lion`.
        joined |= spaced
    items = (item for item in listing.items if item.label in joined)
    faults = (f"{_place(item)}: {several_labels(item.label)}" for item in items)
    advice = "Give each image one label, or leave these out. If such a label is one class, name it another way."
    refuse(f"{where} has rows that cannot be used:", faults, advice)


def _made_of_classes(labels: set[str], separator: str) -> set[str]:
    """A class's own name may hold the separator, so each part must be a class too."""
    joined = set()
    for label in labels:
        names = {part.strip() for part in re.split(separator, label)} - {""}
        if len(names) > 1 and names <= labels:
            joined.add(label)
    return joined


def _joined_by_bars(labels: set[str]) -> set[str]:
    """None where the bars part the levels of a hierarchy: all labels have as many, and no name is on two levels."""
    depths = set()
    levels = defaultdict(set)  # By name.
    for label in labels - {""}:
        names = label.split("|")
        depths.add(len(names))
        for level, name in enumerate(names):
            levels[name.strip()].add(level)
    if len(depths) == 1 and all(len(found) == 1 for found in levels.values()):
        return set()
    return {label for label in labels if "|" in label.strip("|")}


def with_classes(images: Images, classes: list[str] | None = None) -> Images:
    """With the classes, unless they are given, and the bias values that the images have."""
    classes = classes or distinct_names((item.label for item in images.items), "labels")
    values = distinct_names((item.bias for item in images.items if item.bias), "bias values")
    return replace(images, classes=classes, bias_values=values)


def distinct_names(values: Iterable[str], what: str) -> list[str]:
    """The distinct values in a fixed order, numbers by size."""
    names = sorted(set(values), key=_numbers_first)
    alike = defaultdict(list)
    for name in names:
        alike[_look(name)].append(name)
    slips = (" and ".join(map(repr, same)) for same in alike.values() if len(same) > 1)
    refuse(f"These {what} may be the same or not:", slips, "Spell them alike, or name them apart.")
    return names


def _numbers_first(name: str) -> tuple[int, int, str]:
    return (0, len(name), name) if name.isdecimal() else (1, 0, name)


def _look(name: str) -> str:
    """What is left of a name without its case, spacing and Unicode form."""
    if len(name) == 1:  # Single letters in both cases are classes of handwriting, not slips.
        return name
    characters = unicodedata.normalize("NFKC", name)
    visible = "".join(each for each in characters if not each.isspace() and unicodedata.category(each) != "Cf")
    return visible.casefold().removesuffix(".0")
