"""Class folders, with or without folders for the splits above them."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from raydebias.errors import InputError
from raydebias.images.readers.ids import has_digit, is_id_name
from raydebias.images.readers.split_names import SPLIT_NAMES, UNLABELLED, split_in
from raydebias.images.table import Images, Item, clean

Parts = dict[Path, tuple[str, ...]]
MOST_SITES = 9  # More are ids, as patients are, and no bias values.
_NEEDS_TABLE = "Labels in file names need a CSV with path and label."
_AS_CLASSES = "Only if the first folders themselves are your classes, add --set data.layout=class_folders"


def list_class_folders(folder: Path, images: list[Path], layout: str, doubts: bool = False) -> Images:
    """`images` are all that lie below `folder`. With `doubts`, folders that may be sites are refused."""
    found = {path: path.relative_to(folder).parts for path in images}
    tops = _by_top(found)
    splits = {} if layout == "class_folders" else _split_folders(folder, tops, layout == "split_folders")
    if len(tops) == 1 and not splits and _is_nested(*tops.values()):
        (top,) = tops
        return list_class_folders(folder / top, list(tops[top]), layout, doubts)  # As an unpacked archive has it.
    if splits:
        labelled, notes = _in_splits(folder, tops, splits)
    else:
        labelled = {path: ("", *parts) for path, parts in found.items()}
        notes = []
    if layout != "class_folders" and not splits:
        _check_for_deeper_splits(folder, tops)
    sites = {path: parts[1] for path, parts in labelled.items()} if layout == "site_folders" else {}
    if sites:
        labelled = {path: (parts[0], *parts[2:]) for path, parts in labelled.items()}
    elif doubts and layout != "class_folders":
        _check_for_sites(folder, labelled)
    are_bias_values = len(set(sites.values())) <= MOST_SITES
    files = [path for path in images if len(labelled.get(path, ())) > 2]
    if not files:
        raise InputError(f"{folder} has no class folders with images in them, no label file and no Parquet files.")

    def is_loose(path: Path) -> bool:
        if path in labelled:
            return len(labelled[path]) < 3
        return len(found[path]) == 1

    loose = ["/".join(found[path]) for path in images if is_loose(path)]
    if loose:
        notes.append(f"{len(loose):,} images lie outside the class folders and are left out, such as {loose[0]}.")
    items = []
    for path in files:
        split, label = labelled[path][:2]
        split_name = found[path][0] if split else ""
        site = clean(sites.get(path))
        bias = site if are_bias_values else ""
        items.append(Item("/".join(found[path]), clean(label), split, bias, split_name=split_name, site=site))
    if layout != "class_folders" and {"images", "masks"} <= {item.label.casefold() for item in items}:
        raise InputError(f"{folder} holds images and masks, which are for segmentation. {_AS_CLASSES}")
    return replace(Images.of_files(items, files), notes=tuple(notes))


def _by_top(found: Parts) -> dict[str, Parts]:
    """For each first folder, what lies below it."""
    tops: dict[str, Parts] = defaultdict(dict)
    for path, parts in found.items():
        if len(parts) > 1:
            tops[parts[0]][path] = parts[1:]
    return dict(tops)


def _is_nested(below: Parts) -> bool:
    return any(len(parts) > 1 for parts in below.values())


def _split_folders(folder: Path, tops: dict[str, Parts], stated: bool) -> dict[str, str]:
    """The split of each folder that is one. A class may be named `train`, `freight_train` or `test_tube`."""
    named = {top: split_in(top) for top in tops if split_in(top)}
    if stated and not named:
        raise InputError(f"data.layout is split_folders, but no folder in {folder} is named like train, val or test.")
    if stated:
        return named
    folder_counts = Counter(named.values())
    others = sorted(tops.keys() - named.keys())
    training = [top for top, split in named.items() if split == "train" and _is_nested(tops[top])]
    exact = any(top.casefold() in SPLIT_NAMES for top in training)
    several_splits = len(folder_counts) > 1 and ("train" in folder_counts or not others)
    all_in_parts = len(training) > 1 and not others
    if not (exact or several_splits or all_in_parts):
        return {}
    alike = [top for top in named if top.casefold() not in SPLIT_NAMES and folder_counts[named[top]] > 1]
    if others or any(named[top] != UNLABELLED and _is_nested(tops[top]) for top in alike):
        doubt = f"In {folder}, {', '.join(sorted(named))} may be splits or classes"
        if others:
            doubt += f", and beside them {', '.join(others[:10])}, not val or test"
        raise InputError(
            f"{doubt}. To read them as splits, and nothing else, add --set data.layout=split_folders. {_AS_CLASSES}"
        )
    return named


def _in_splits(folder: Path, tops: dict[str, Parts], splits: dict[str, str]) -> tuple[Parts, list[str]]:
    """For each image, its split and then its path from the split's class folders."""
    labelled: Parts = {}
    notes = [f"{top}/ is no split, and is left out." for top in tops if top not in splits]
    classes: set[str] = set()
    for top in sorted(splits, key=lambda top: splits[top] != "train"):
        below = tops[top]
        # One folder that holds the classes, as in seg_train/seg_train/<class>, is no class itself.
        while len(inner := _by_top(below)) == 1 and _is_nested(*inner.values()):
            if inner.keys() & classes and not _by_top(*inner.values()).keys() <= classes:
                break
            (below,) = inner.values()
        if splits[top] == "train" and not _is_nested(below):
            raise InputError(
                f"{folder / top} has no class folders, so its images have no labels. {_NEEDS_TABLE} {_AS_CLASSES}"
            )
        if splits[top] == UNLABELLED or not _is_nested(below):
            notes.append(f"{top}/ has no labels, so its {len(below):,} images are left out.")
        else:
            labelled |= {path: (splits[top], *parts) for path, parts in below.items()}
            classes |= _by_top(below).keys()
    return labelled, notes


def _check_for_deeper_splits(folder: Path, tops: dict[str, Parts]) -> None:
    """The first folders are about to become the classes. What lies in them may say otherwise."""
    contents = []
    depths = set()
    for top, below in tops.items():
        depth = 0
        while len(inner := _by_top(below)) == 1 and _is_nested(*inner.values()):
            (below,) = inner.values()
            depth += 1
        depths.add(depth)
        contents.append(frozenset(inner))
        has_splits = {"train"} < {split_in(name) for name in inner} - {""}
        if has_splits and any(split_in(name) == "train" and len(_by_top(inner[name])) > 1 for name in inner):
            raise InputError(f"{folder / top} holds splits of its own: give that folder. {_AS_CLASSES}")
    if len(depths) > 1 and len(set(contents)) == 1 and len(contents[0]) > 1:
        alike = f"{', '.join(list(tops)[:3])} each hold the same folders ({', '.join(sorted(contents[0])[:5])})"
        raise InputError(f"In {folder}, {alike}, at different depths. Give one of them. {_AS_CLASSES}")


def _check_for_sites(folder: Path, labelled: Parts) -> None:
    """As in DomainBed, the classes may be the second folders, where most of those stand in several first ones."""
    pairs = {parts[1:3] for parts in labelled.values() if len(parts) > 3 and not split_in(parts[2])}
    outer = sorted({top for top, _ in pairs})
    inner = Counter(name for _, name in pairs)
    repeated = sorted(name for name, count in inner.items() if count > 1)
    # Patients may be numbered anew in each class, or have images in several.
    are_numbered = all(map(has_digit, inner)) and len(inner) > len(outer)
    are_ids = all(map(is_id_name, inner)) or (are_numbered and len(pairs) < len(inner) * len(outer))
    if len(repeated) < max(2, len(inner) / 2) or are_ids:
        return
    raise InputError(
        f"In {folder}, {', '.join(outer[:3])} hold folders of the same names ({', '.join(repeated[:5])}), so either "
        "may be the classes. If the first folders are sites, with the classes in them, add "
        f"--set data.layout=site_folders. {_AS_CLASSES}"
    )
