"""`data.planted_ratio`: a shortcut of a chosen strength in real images, made by leaving some of them out."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment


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
