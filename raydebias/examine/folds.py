"""Folds that keep copies of a picture, and images with one id, together."""

import math
import warnings
from typing import TYPE_CHECKING

import numpy as np

from raydebias.config.sections import BY_CONFLICTS, ResolvedProxy
from raydebias.errors import InputError

if TYPE_CHECKING:  # `status` counts folds, and needs no torch.
    from torch import Tensor

# StratifiedGroupKFold takes milliseconds for each group, so single images are dealt into this many beforehand.
BUNDLES_IN_A_FOLD = 20
# With fewer, one image moves the blind score by about a point.
ENOUGH_CONFLICTS = 100
# With fewer, a network that trains from scratch has too little to learn from.
FEWEST_CONFLICTS = 20
FEWEST_IN_CLASS = 5


def scoring_folds(spec: ResolvedProxy, train_conflicts: int, val_conflicts: int, evidence: float) -> int:
    """How many folds score a run, each with a network of its own. At 0 the validation split does."""
    if spec.scored_on not in BY_CONFLICTS:
        return {"val": 0, "one_fold": 1, "all_folds": spec.cv_folds}[spec.scored_on]
    if not evidence or not train_conflicts or val_conflicts >= ENOUGH_CONFLICTS:
        return 0
    if spec.scored_on == "val_or_fold":
        return 1
    in_a_fold = (train_conflicts + val_conflicts) / spec.cv_folds
    return min(math.ceil(ENOUGH_CONFLICTS / in_a_fold), spec.cv_folds)


def without_tiny_classes(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In a mean over classes, a stray image would count as a whole one. All rows stay unless two classes remain."""
    common = rows[np.bincount(labels)[labels[rows]] >= FEWEST_IN_CLASS]
    return common if len(set(labels[common])) > 1 else rows


def assign_folds(labels: "Tensor", units: np.ndarray, count: int, seed: int) -> "Tensor":
    """Each row's fold, with the classes spread evenly. Very small data gets fewer folds."""
    from sklearn.model_selection import StratifiedGroupKFold  # A trial's worker never pays for this import.

    classes = labels.cpu().numpy()
    groups = _bundled(classes, units, count * BUNDLES_IN_A_FOLD, seed)
    count = min(count, len(np.unique(groups)), int(np.bincount(classes).max()))
    if count < 2:
        raise InputError(
            "Folds need two training or validation images of a class that are no copies and share no id. "
            "Check data.group_column."
        )
    folds = np.zeros(len(classes), np.int64)
    with warnings.catch_warnings(action="ignore"):  # A class with fewer images than folds is allowed.
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        for fold, (_, held_out) in enumerate(splitter.split(classes, classes, groups)):
            folds[held_out] = fold
    _, without_gaps = np.unique(folds, return_inverse=True)
    return labels.new_tensor(without_gaps)


def _bundled(classes: np.ndarray, units: np.ndarray, bundles: int, seed: int) -> np.ndarray:
    """Each row's group: its unit, or for a single image one of its class's bundles."""
    _, groups, sizes = np.unique(units, return_inverse=True, return_counts=True)
    single = sizes[groups] == 1
    for label in np.unique(classes):
        rows = np.random.default_rng([seed, label]).permutation(np.flatnonzero((classes == label) & single))
        groups[rows] = len(sizes) + label * bundles + np.arange(len(rows)) % bundles
    return groups
