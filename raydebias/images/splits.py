"""Seeded choices among images: the splits that data lacks, subsets, a planted ratio, bias values and label noise."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.table import LEFT_OUT, SPLITS, Images, Item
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
    if not len(pool):
        raise InputError(
            "Your splits hold out every image, so none is left to train on. "
            "If they come from a file of splits that is not meant, add --set data.split_file=none."
        )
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


def split_rng(spec: DataSpec, split: str, purpose: int) -> np.random.Generator:
    """Its own stream for each split and purpose, so that changing one leaves the others as they were."""
    return np.random.default_rng([spec.seed, SPLITS.index(split), purpose])


def assign_bias(labels: np.ndarray, classes: int, ratio: float, rng: np.random.Generator) -> np.ndarray:
    """`ratio` of each class gets the class's own value, and the rest spread evenly over the others."""
    bias = labels.astype(np.int64)
    for label in range(classes):
        rows = rng.permutation(np.flatnonzero(labels == label))
        conflicts = rows[round(ratio * len(rows)) :]
        others = rng.permutation(np.delete(np.arange(classes), label))
        bias[conflicts] = np.resize(others, len(conflicts))
    return bias


def generated_bias(spec: DataSpec, split: str, labels: np.ndarray, classes: int) -> np.ndarray:
    """Validation is as biased as training; the test set has no bias."""
    ratio = 1 / classes if split == "test" else spec.bias_ratio
    return assign_bias(labels, classes, ratio, split_rng(spec, split, 0))


def noisy_labels(spec: DataSpec, split: str, labels: np.ndarray, classes: int) -> np.ndarray:
    """`label_noise` of the labels moved to another class. Test labels stay true."""
    if split == "test":
        return labels
    rng = split_rng(spec, split, 1)
    rows = rng.permutation(len(labels))[: round(spec.label_noise * len(labels))]
    noisy = labels.copy()
    noisy[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
    return noisy


def limited_rows(spec: DataSpec, split: str, count: int) -> np.ndarray:
    """The rows that `max_images` keeps, in their order."""
    return np.sort(split_rng(spec, split, 2).permutation(count)[: spec.max_images])


def planted_values(labels: np.ndarray, bias: np.ndarray, classes: int, values: int) -> np.ndarray:
    """The bias value that each class will mostly have."""
    counts = np.bincount(labels * values + bias, minlength=classes * values).reshape(classes, values)
    common = counts.argmax(axis=1)
    if (2 * counts.max(axis=1) > counts.sum(axis=1)).all() and len(set(common)) > 1:
        return common  # The data has a shortcut already.
    # Share the values out evenly, with as many images as can be. The logarithm keeps any class from getting few.
    repeats = math.ceil(classes / values)
    gains = np.tile(np.log(counts + 1e-3), repeats)
    gains[:, -values:] -= 1e3  # The last round of values is only for the classes that are left over.
    return linear_sum_assignment(gains, maximize=True)[1] % values


def planted_rows(labels: np.ndarray, follows: np.ndarray, draws: np.ndarray, ratio: float) -> np.ndarray:
    """The most rows of which `ratio` in each class follow the shortcut. Those with the lowest `draws` stay."""
    kept = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        rows = rows[draws[rows].argsort(kind="stable")]
        following = rows[follows[rows]]
        conflicts = rows[~follows[rows]]
        total = len(following) / ratio
        if ratio < 1:
            total = min(total, len(conflicts) / (1 - ratio))
        kept.append(following[: round(total * ratio)])
        kept.append(conflicts[: round(total * (1 - ratio))])
    return np.sort(np.concatenate(kept))


def planted(images: Images, spec: DataSpec) -> tuple[Images, list[int]]:
    """With the training and validation splits thinned to `planted_ratio`. Also each class's usual bias value."""
    assert spec.planted_ratio is not None
    labels = images.labels
    bias = images.bias
    pooled = np.isin(images.splits, ("train", "val"))
    unknown = int((bias[pooled] < 0).sum())
    if unknown or len(set(bias[pooled])) < 2:
        lack = f"{unknown:,} of them have none" if unknown else "they all have the same"
        raise InputError(f"data.planted_ratio needs a bias value for each training and validation image, and {lack}.")
    present, numbers = np.unique(labels[pooled], return_inverse=True)
    values, shown = np.unique(bias[pooled], return_inverse=True)
    usual = np.full(len(images.classes), -1)
    usual[present] = values[planted_values(numbers, shown, len(present), len(values))]
    draws = unit_draws(np.arange(len(images)), images.keys, [""] * len(images), spec.seed, 1)
    splits = np.where(pooled, LEFT_OUT, images.splits)
    for split in ("train", "val"):
        rows = np.flatnonzero(images.splits == split)
        follows = bias[rows] == usual[labels[rows]]
        kept = rows[planted_rows(labels[rows], follows, draws[rows], spec.planted_ratio)]
        lost = np.setdiff1d(labels[rows], labels[kept])
        if len(lost) and (split == "train" or not len(kept)):
            raise InputError(
                f"data.planted_ratio: no {split} image of '{images.classes[lost[0]]}' would be left. "
                "Each class needs images with its usual bias value, and images without it."
            )
        splits[kept] = split
    return images.with_column("split", splits.tolist()), usual.tolist()


def limited(images: Images, spec: DataSpec) -> Images:
    """To `max_images` of each split. Whatever thinned the splits, target images stay."""
    splits = np.full(len(images), LEFT_OUT)
    for split in SPLITS:
        rows = np.flatnonzero(images.splits == split)
        splits[rows[limited_rows(spec, split, len(rows))]] = split
    splits[images.target] = "train"
    return images if (splits == images.splits).all() else images.with_column("split", splits.tolist())


def with_noise(images: Images, spec: DataSpec) -> Images:
    if not spec.label_noise:
        return images
    labels = images.labels.copy()
    for split in SPLITS:
        rows = images.splits == split
        labels[rows] = noisy_labels(spec, split, labels[rows], len(images.classes))
    return images.with_column("noisy", [images.classes[label] for label in labels.tolist()])


def usual_bias(labels: np.ndarray, bias: np.ndarray, classes: int) -> list[int]:
    """Each class's most common bias value, or -1 where none is known."""
    known = (bias[(labels == label) & (bias >= 0)] for label in range(classes))
    return [int(np.bincount(values).argmax()) if len(values) else -1 for values in known]
