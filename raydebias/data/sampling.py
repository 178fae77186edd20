"""Seeded choices shared by the data sources: bias values, label noise and subsets."""

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.dataset import SPLITS


def split_rng(spec: DataSpec, split: str, purpose: int) -> np.random.Generator:
    """Its own stream for each split and purpose, so that changing one leaves the others as they were."""
    return np.random.default_rng([spec.seed, SPLITS.index(split), purpose])


def assign_bias(labels: np.ndarray, classes: int, ratio: float, rng: np.random.Generator) -> np.ndarray:
    """`ratio` of each class gets the class's own value, and the rest spread evenly over the others."""
    bias = labels.copy()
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
