"""Builds the row table of a user's data: each image's key, label, bias value, unit and split."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.copies import find_copies
from raydebias.data.dataset import LEFT_OUT, POOLED_SPLITS, SPLITS
from raydebias.data.decoding import decode_new
from raydebias.data.framing import choose_framing, describe_levels, grey_levels
from raydebias.data.listing import Item, Listing, refuse
from raydebias.data.pictures import Crop
from raydebias.data.readers.labels import distinct_names, refuse_many_classes
from raydebias.data.sampling import limited_rows, noisy_labels, planted_rows, planted_values
from raydebias.data.split_table import split_lines
from raydebias.data.splitting import cut_splits, inseparable, unit_draws, without_overlap
from raydebias.data.stored_data import StoredData, listed_table, stored_splits, table_to_store
from raydebias.data.target_images import check_enough, without_twins
from raydebias.data.writer import DatasetWriter
from raydebias.errors import InputError
from raydebias.pool import Pool


def build_own(
    listing: Listing, crop: Crop | None, stored: StoredData | None, pool: Pool, spec: DataSpec, writer: DatasetWriter
) -> None:
    refuse_many_classes([item.label for item in listing.items], spec.source)
    classes = distinct_names((item.label for item in listing.items), "labels")
    if len(classes) < 2:
        lack = f"{spec.source} needs at least two classes, and has: {', '.join(classes) or 'none'}."
        raise InputError(" ".join([lack, *listing.notes]))
    distinct_names((item.bias for item in listing.items if item.bias), "bias values")  # Before the slow part.
    framing = stored.framing if stored else choose_framing(listing, spec, crop)
    decoded = decode_new(listing, framing, pool)
    unreadable = _describe_faults(listing, decoded.faults)
    readable = np.delete(np.arange(len(listing.items)), list(decoded.faults))
    items = [listing.items[row] for row in readable]
    keys = decoded.keys[readable]
    if len({item.label for item in items}) < 2:
        all_found = all(map(os.path.exists, listing.files))
        advice = "" if all_found else "A label file's paths start from its folder, or data.image_folder."
        refuse("Too few images can be read:", unreadable, advice)

    bias_values = distinct_names((item.bias for item in items if item.bias), "bias values")
    labels = numbered([item.label for item in items], classes)
    bias = numbered([item.bias for item in items], bias_values)
    groups = [item.group for item in items]
    target = np.array([item.target for item in items])
    own = int((~target).sum())  # Target images come last. They have no say in the others' splits.
    pictures, copy_notes = find_copies(keys[:own].tolist(), labels[:own], framing, spec)
    own_units = inseparable(pictures, groups[:own])
    if target.any():
        with_targets = find_copies(keys.tolist(), labels, framing, spec, asking=target).names
        pictures = (inseparable([*pictures, *[b""] * target.sum()], with_targets) + 1).tolist()
    units = inseparable(pictures, groups)
    if spec.target_images:
        check_enough(len(set(keys[target].tolist())), spec.target_images, classes)
    overlap_notes: tuple[str, ...] = ()
    listed = listed_table(items, keys)
    fingerprint = None
    try:
        if stored and stored.rows:
            chosen = stored_splits(stored, listed, classes, spec)
            splits = _placed(chosen, len(items))
            fingerprint = stored.summary.fingerprint
        else:
            splits = np.full(len(items), "train", "U8")
            splits[:own], overlap_notes = _cut(items[:own], labels[:own], own_units, keys[:own], spec)
            if spec.overlap == "leave_out":
                splits, twin_notes = without_twins(splits, units, target)
                overlap_notes += twin_notes
            if not set(SPLITS) <= set(splits):
                raise InputError("Every image of a held-out split shares its picture or its id with a target image.")
            chosen = {split: np.flatnonzero(splits == split) for split in SPLITS}
    except InputError as error:
        refuse(f"{error} These images cannot be read:", unreadable)
        raise
    usual = usual_bias(labels[chosen["train"]], bias[chosen["train"]], len(classes))
    if stored and not stored.summary.spread:
        usual = stored.summary.usual_bias  # Images that are now in no split had a say in it.
    if not fingerprint:
        if spec.planted_ratio is not None:
            usual = _plant(chosen, labels, bias, keys, classes, spec)
        if framing.levels:
            framing = framing._replace(levels=grey_levels(listing, readable[chosen["train"]].tolist(), spec))
            decode_new(listing, framing, pool)
        chosen = {split: rows[limited_rows(spec, split, len(rows))] for split, rows in chosen.items()}
        if target.any():  # Whatever thinned the splits, these stay.
            chosen["train"] = np.union1d(chosen["train"], np.flatnonzero(target))

    names = {}
    extras = {}
    for split, rows in chosen.items():
        columns = {"keys": keys[rows], "units": units[rows].astype(np.int64), "positions": readable[rows]}
        writer.add_rows(split, noisy_labels(spec, split, labels[rows], len(classes)), bias[rows], **columns)
        writer.add_flags(split, "checked", np.array([items[row].checked for row in rows]))
        writer.add_flags(split, "target", target[rows])
        names[split] = [items[row].name for row in rows]
        extras[split] = [items[row].extra for row in rows] if listing.extra_columns else []
    inventory = {
        "unreadable": unreadable,
        "duplicates": [_describe(rows, items, splits) for rows in _sharing(pictures)],
        "straddling_ids": _straddling(items, splits),
        "untrained_classes": np.delete(classes, labels[chosen["train"]]).tolist(),
        "names": names,
        "ids": [items[row].ids for split in POOLED_SPLITS for row in chosen[split]],
        "notes": listing.notes + overlap_notes + copy_notes + describe_levels(framing),
        "extra_columns": listing.extra_columns,
        "extra": extras,
        "corrections": listing.corrections,
        "uncorrected": listing.uncorrected,
    }
    writer.add_inventory(inventory)
    absent = [listing.items[row] for row in decoded.faults]
    absent += listing.left_out
    writer.add_split_table(split_lines(items, _placed(chosen, len(items)), units, absent))
    writer.add_row_table(table_to_store(listed, chosen, classes, spec))
    writer.finish(classes, bias_values, usual, listing.metrics, framing, fingerprint)


def _placed(chosen: dict[str, np.ndarray], count: int) -> np.ndarray:
    placed = np.full(count, LEFT_OUT)
    for split, rows in chosen.items():
        placed[rows] = split
    return placed


def _describe_faults(listing: Listing, faults: dict[int, str]) -> list[str]:
    """An image that a label file names by its id is shown with its file's extension."""
    if not faults:
        return []
    file_names = {file.stem: file.name for file in listing.files}
    named = ((listing.items[row].name, fault) for row, fault in faults.items())
    return [f"{file_names.get(name, name)}: {fault}" for name, fault in named]


def _cut(
    items: list[Item], labels: np.ndarray, units: np.ndarray, keys: np.ndarray, spec: DataSpec
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's split, and notes on those that are left out."""
    given = np.array([item.split for item in items], "U5")
    if spec.overlap == "leave_out":
        given = without_overlap(given, units)
    notes = _describe_overlap(items, given, units)
    draws = unit_draws(units, keys, [item.group for item in items], spec.seed)
    return cut_splits(given, labels, units, draws, spec), notes


def _describe_overlap(items: list[Item], given: np.ndarray, units: np.ndarray) -> tuple[str, ...]:
    """Refuses where too little is left to train on."""
    left = given == LEFT_OUT
    notes = []
    for was, name in ((("", "train"), "training"), (("val",), "validation")):
        rows = [row for row in np.flatnonzero(left) if items[row].split in was]
        if rows:
            twin = items[np.flatnonzero((units == units[rows[0]]) & ~left)[0]]
            count = f"1 {name} image is" if len(rows) == 1 else f"{len(rows):,} {name} images are"
            splits = "test" if name == "validation" else "test or validation"
            notes.append(
                f"{count} left out, since your {splits} split has the same picture or id, "
                f"such as {items[rows[0]].name} and {twin.name}."
            )
    trained = {item.label for item, split in zip(items, given, strict=True) if split in ("", "train")}
    if notes and len(trained) < 2:
        raise InputError(
            f"{notes[0]} That leaves fewer than two classes to train on. Split the images anew, or pass over ids with "
            "--set data.group_column=none. To train on them though it flatters the scores: --set data.overlap=keep"
        )
    return tuple(notes)


def _plant(
    chosen: dict[str, np.ndarray],
    labels: np.ndarray,
    bias: np.ndarray,
    keys: np.ndarray,
    classes: list[str],
    spec: DataSpec,
) -> list[int]:
    """Thin the training and validation rows in `chosen`, and return each class's usual bias value."""
    assert spec.planted_ratio is not None
    rows = np.concatenate([chosen["train"], chosen["val"]])
    unknown = int((bias[rows] < 0).sum())
    if unknown or len(set(bias[rows])) < 2:
        lack = f"{unknown:,} of them have none" if unknown else "they all have the same"
        raise InputError(f"data.planted_ratio needs a bias value for each training and validation image, and {lack}.")
    present, numbers = np.unique(labels[rows], return_inverse=True)
    values, shown = np.unique(bias[rows], return_inverse=True)
    usual = np.full(len(classes), -1)
    usual[present] = values[planted_values(numbers, shown, len(present), len(values))]
    draws = unit_draws(np.arange(len(keys)), keys, [""] * len(keys), spec.seed, 1)
    for split in ("train", "val"):
        rows = chosen[split]
        follows = bias[rows] == usual[labels[rows]]
        kept = rows[planted_rows(labels[rows], follows, draws[rows], spec.planted_ratio)]
        lost = np.setdiff1d(labels[rows], labels[kept])
        if len(lost) and (split == "train" or not len(kept)):
            raise InputError(
                f"data.planted_ratio: no {split} image of '{classes[lost[0]]}' would be left. "
                "Each class needs images with its usual bias value, and images without it."
            )
        chosen[split] = kept
    return usual.tolist()


def numbered(values: list[str], names: list[str]) -> np.ndarray:
    number = {name: index for index, name in enumerate(names)}
    return np.array([number.get(value, -1) for value in values])


def _sharing(keys: Sequence[Hashable]) -> list[list[int]]:
    """The sets of rows that have one key, which is not empty."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return [found for key, found in rows.items() if key and len(found) > 1]


def _straddling(items: list[Item], splits: np.ndarray) -> list[str]:
    """An image of each id that stands in several splits."""
    sets = _sharing([item.group for item in items])
    return [f"that of {items[rows[0]].name}" for rows in sets if len(set(splits[rows]) - {LEFT_OUT}) > 1]


def _describe(rows: list[int], items: list[Item], splits: np.ndarray) -> list[dict[str, str]]:
    return [{"name": items[row].name, "label": items[row].label, "split": str(splits[row])} for row in rows]


def usual_bias(labels: np.ndarray, bias: np.ndarray, classes: int) -> list[int]:
    """Each class's most common bias value, or -1 where none is known."""
    known = (bias[(labels == label) & (bias >= 0)] for label in range(classes))
    return [int(np.bincount(values).argmax()) if len(values) else -1 for values in known]
