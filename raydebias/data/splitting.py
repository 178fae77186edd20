"""Cuts the splits that a user's data lacks, and thins them."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydebias.config.sections import DataSpec
from raydebias.data.listing import LEFT_OUT, SPLITS, Images, Item
from raydebias.errors import InputError
from raydebias.store.cache import digest


def inseparable(*keys: Sequence[Hashable]) -> np.ndarray:
    """A number for each row, shared by rows that any key links, directly or not. An empty key links none."""
    count = len(keys[0])
    targets = []
    for values in keys:
        first: dict[Hashable, int] = {}
        for row, value in enumerate(values):
            first.setdefault(value, row)
            targets.append(first[value] if value else row)
    rows = np.tile(np.arange(count), len(keys))
    links = coo_array((np.ones(len(targets), bool), (rows, targets)), (count, count))
    return connected_components(links, directed=False)[1]


def unit_draws(units: np.ndarray, keys: Sequence[bytes], groups: Sequence[str], *seed: int) -> np.ndarray:
    """For each row, a number from 0 to 1 that depends on nothing but the seed and its id, or else its picture."""
    names: dict[int, tuple[bool, str]] = {}
    for unit, key, group in zip(units.tolist(), keys, groups, strict=True):
        name = (not group, group or key.decode())
        names[unit] = min(name, names.get(unit, name))
    draws = {unit: int(digest(seed, name), 16) / 16**20 for unit, name in names.items()}
    return np.array([draws[unit] for unit in units.tolist()])


def with_splits(images: Images, spec: DataSpec) -> Images:
    given = images.splits
    if spec.overlap == "leave_out":
        given = without_overlap(given, images.units)
    notes = _describe_overlap(images.items, given, images.units)
    draws = unit_draws(images.units, images.keys, [item.group for item in images.items], spec.seed)
    splits = cut_splits(given, images.labels, images.units, draws, spec)
    return images.with_column("split", splits.tolist()).with_notes(*notes)


def without_twins(images: Images) -> Images:
    """Leaves out the held-out images that share a picture or an id with a target image."""
    twins = np.isin(images.splits, ("val", "test")) & np.isin(images.units, images.units[images.target])
    if not twins.any():
        return images
    splits = np.where(twins, LEFT_OUT, images.splits).tolist()
    if not set(SPLITS) <= set(splits):
        raise InputError("Every image of a held-out split shares its picture or its id with a target image.")
    note = f"Left out of the test or validation split, since data.target_images has the picture or id: {twins.sum():,}."
    return images.with_column("split", splits).with_notes(note)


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


def without_overlap(given: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The given splits, where a unit that stands in several is left out of all but the most held-out."""
    ranks = np.select([given == "val", given == "test"], [1, 2], default=0)
    highest = np.zeros(len(units), int)
    np.maximum.at(highest, units, ranks)
    return np.where(ranks < highest[units], LEFT_OUT, given)


def cut_splits(
    given: np.ndarray, labels: np.ndarray, units: np.ndarray, draws: np.ndarray, spec: DataSpec
) -> np.ndarray:
    """Each row's split. A missing split takes its share from training, in whole units."""
    splits = np.where(given == "", "train", given)
    pool = np.flatnonzero(splits == "train")
    shares = {"test": spec.test_share, "val": spec.val_share}
    missing = {name: share for name, share in shares.items() if name not in given}
    # A unit with a row in a given split stays in training, so that the cut leaks nothing more.
    rows = pool[~np.isin(units[pool], np.delete(units, pool))]
    if spec.split_rule == "hash":
        splits[rows] = _by_draw(labels[rows], units[rows], draws[rows], missing)
    else:
        splits[rows] = _by_class(labels[rows], units[rows], spec.seed, missing)
    for name in ("train", *missing):
        if name not in splits:
            raise InputError(
                f"No images are left for the {name} split. A class needs at least three that are not copies of "
                "each other and do not share an id. Add images, or pass over ids with --set data.group_column=none."
            )
    return splits


def _by_draw(labels: np.ndarray, units: np.ndarray, draws: np.ndarray, shares: dict[str, float]) -> np.ndarray:
    """Test takes the lowest draws and validation the highest, so that neither share moves the other split."""
    splits = np.full(len(labels), "train")
    places = {"test": draws, "val": 1 - draws}
    for name, share in shares.items():
        splits[places[name] < share] = name
    # The rest happens only on very small data, where chance leaves a class or a split with nothing.
    for label in np.setdiff1d(labels, labels[splits == "train"]):
        rows = np.flatnonzero(labels == label)
        nearest = rows[np.abs(draws[rows] - 0.5).argmin()]
        splits[units == units[nearest]] = "train"
    for name in shares:
        if name in splits:
            continue
        for row in places[name].argsort(kind="stable"):
            moved = np.where(units == units[row], name, splits)
            if set(moved) > set(splits) and np.isin(labels, labels[moved == "train"]).all():
                splits = moved
                break
    return splits


def _by_class(labels: np.ndarray, units: np.ndarray, seed: int, shares: dict[str, float]) -> np.ndarray:
    """Exactly its share of each class, at the price that one more image moves many others."""
    splits = np.full(len(labels), "train")
    names, first, sizes = np.unique(units, return_index=True, return_counts=True)
    rng = np.random.default_rng([seed, 5])
    for label in np.unique(labels[first]):
        members = rng.permutation(np.flatnonzero(labels[first] == label))
        total = sizes[members].sum()
        left = members[1:]  # Every class keeps a unit for training.
        for name, share in shares.items():
            middles = sizes[left].cumsum() - sizes[left] / 2
            count = max(1, int(np.searchsorted(middles, share * total)))
            splits[np.isin(units, names[left[:count]])] = name
            left = left[count:]
    return splits
