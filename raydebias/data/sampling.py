"""Seeded choices shared by the data sources: bias values, label noise, subsets, and a planted ratio."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from raydebias.config.sections import DataSpec
from raydebias.data.listing import LEFT_OUT, SPLITS, Images
from raydebias.data.splitting import unit_draws
from raydebias.errors import InputError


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
