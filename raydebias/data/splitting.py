"""Cuts the splits that a user's data lacks."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec


def inseparable(*keys: Sequence[Hashable]) -> np.ndarray:
    """A number for each row, shared by rows that any key links, directly or not. An empty key links none."""
    count = len(keys[0])
    targets = []
    for values in keys:
        first: dict[Hashable, int] = {}
        targets += [first.setdefault(value, row) if value else row for row, value in enumerate(values)]
    links = coo_array((np.ones(len(targets), bool), (np.tile(np.arange(count), len(keys)), targets)), (count, count))
    return connected_components(links, directed=False)[1]


def cut_splits(given: np.ndarray, labels: np.ndarray, units: np.ndarray, spec: DataSpec) -> np.ndarray:
    """Each row's split. A missing split takes its share of each class from training, in whole units."""
    splits = np.where(given == "", "train", given)
    pool = np.flatnonzero(splits == "train")
    missing = {name: share for name, share in (("test", spec.test_share), ("val", spec.val_share)) if name not in given}
    # A unit with a row in a given split stays in training, so that the cut leaks nothing more.
    movable = ~np.isin(units[pool], np.delete(units, pool))
    names, first, sizes = np.unique(units[pool][movable], return_index=True, return_counts=True)
    unit_labels, rng = labels[pool][movable][first], np.random.default_rng([spec.seed, 5])
    for label in np.unique(unit_labels):
        members = rng.permutation(np.flatnonzero(unit_labels == label))
        total, left = sizes[members].sum(), members[1:]  # Every class keeps a unit for training.
        for name, share in missing.items():
            middles = sizes[left].cumsum() - sizes[left] / 2
            count = max(1, int(np.searchsorted(middles, share * total)))
            splits[pool[np.isin(units[pool], names[left[:count]])]] = name
            left = left[count:]
    for name in ("train", *missing):
        if name not in splits:
            raise InputError(
                f"No images are left for the {name} split. A class needs at least three that are not copies of "
                "each other and do not share an id."
            )
    return splits
