"""Folds that keep copies of a picture, and images with one id, together."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.errors import InputError

# StratifiedGroupKFold takes milliseconds for each group, so single images are dealt into this many beforehand.
BUNDLES_IN_A_FOLD = 20
# With fewer, one image moves the blind score by about a point.
ENOUGH_HARD_IMAGES = 100


def scoring_folds(spec: ProxySpec, hard_train: int, hard_val: int, evidence: float) -> int:
    """How many folds score a run, each with a network of its own. At 0 the validation split does."""
    if spec.scored_on != "auto":
        return {"val": 0, "one_fold": 1, "all_folds": spec.cv_folds}[spec.scored_on]
    if not evidence or not hard_train or hard_val >= ENOUGH_HARD_IMAGES:
        return 0
    in_a_fold = (hard_train + hard_val) / spec.cv_folds
    return min(math.ceil(ENOUGH_HARD_IMAGES / in_a_fold), spec.cv_folds)


def assign_folds(labels: Tensor, units: np.ndarray, count: int, seed: int) -> Tensor:
    """Each row's fold, with the classes spread evenly. Very small data gets fewer folds."""
    from sklearn.model_selection import StratifiedGroupKFold  # Only the proxy's job pays for this import.

    classes = labels.cpu().numpy()
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    groups, bundles = units.copy(), count * BUNDLES_IN_A_FOLD
    for label in np.unique(classes):
        rows = np.random.default_rng([seed, label]).permutation(
            np.flatnonzero((classes == label) & (sizes[units] == 1))
        )
        groups[rows] = len(sizes) + label * bundles + np.arange(len(rows)) % bundles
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
    return torch.from_numpy(np.unique(folds, return_inverse=True)[1]).to(labels.device)
