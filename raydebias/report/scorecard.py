"""One model's accuracy by class and by group, with intervals, and its confusion matrix."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from raydebias.wording.evaluation import NO_VALUE

ENOUGH_KNOWN = 100
TINY_GROUP = 20
SHOWN_CONFUSIONS = 10


def scorecard(
    labels: np.ndarray, predictions: np.ndarray, bias: np.ndarray, classes: Sequence[str], values: Sequence[str]
) -> dict[str, Any]:
    """Plain JSON values. `bias` is -1 where unknown, and those images of a class are a group too."""
    correct = labels == predictions
    pairs, index = np.unique(np.stack([labels, bias], axis=1), axis=0, return_inverse=True)
    groups = []
    for at, (label, value) in enumerate(pairs.tolist()):
        names = {"label": classes[label], "bias": values[value] if value >= 0 else None}
        groups.append(names | counts_of(correct[index == at]))
    worst = min(groups, key=lambda group: group["accuracy"])
    confusion = np.bincount(labels * len(classes) + predictions, minlength=len(classes) ** 2)
    confusion = confusion.reshape(len(classes), len(classes))
    sizes = {(group["label"], group["bias"]): group["images"] for group in groups}
    present_classes = [classes[label] for label in np.unique(labels)]
    present_values = [values[value] for value in np.unique(bias[bias >= 0])]
    return counts_of(correct) | {
        "worst_group_accuracy": worst["accuracy"],
        "group_mean_accuracy": fmean(group["accuracy"] for group in groups),
        "worst_group": worst,
        "groups": groups,
        "classes": [{"label": classes[label]} | counts_of(correct[labels == label]) for label in np.unique(labels)],
        "confusion": {"classes": list(classes), "counts": confusion.tolist()},
        "common_confusions": _common_confusions(confusion, classes),
        "warnings": thin_groups(sizes, present_classes, present_values),
    }


def _common_confusions(confusion: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    wrong = confusion - np.diag(np.diag(confusion))
    commonest_first = (-wrong).argsort(axis=None, kind="stable")
    found = []
    for cell in commonest_first[:SHOWN_CONFUSIONS]:
        true, taken = divmod(int(cell), len(classes))
        if wrong[true, taken]:
            found.append({"label": classes[true], "prediction": classes[taken], "images": int(wrong[true, taken])})
    return found


def counts_of(correct: np.ndarray) -> dict[str, Any]:
    count = len(correct)
    right = int(correct.sum())
    return {"images": count, "correct": right, "accuracy": right / count, "interval": wilson_interval(right, count)}


def wilson_interval(right: int, count: int) -> list[float]:
    """At 95%."""
    from scipy.stats import binomtest  # Half a second, which `status` pays only once there is a verdict.

    return [float(end) for end in binomtest(right, count).proportion_ci(method="wilson")]


def knows_bias(known: int, images: int) -> bool:
    """With fewer known bias values, and those in the minority, the proxy's errors are the better measure."""
    return known > 0 and known >= min(images / 2, ENOUGH_KNOWN)


def class_balanced(groups: Sequence[Sequence[int]]) -> float:
    """From each group's class, bias value, images and right answers."""
    labels, _, sizes, right = np.array(groups).T
    images = np.bincount(labels, sizes)
    return float(np.mean(np.bincount(labels, right)[images > 0] / images[images > 0]))


def thin_groups(
    sizes: Mapping[tuple[str, str | None], int], classes: Sequence[str], values: Sequence[str]
) -> list[str]:
    """Warnings where there are too few images of a class and bias value for the figures by group to hold."""
    counts = {}
    for name, value in itertools.product(classes, values):
        counts[f"{name} with {value}"] = sizes.get((name, value), 0)
    if values:
        counts |= {f"{name} with {NO_VALUE}": size for (name, value), size in sizes.items() if value is None}
    empty = [name for name, size in counts.items() if not size]
    tiny = [f"{name} ({size})" for name, size in counts.items() if 0 < size < TINY_GROUP]
    warnings = []
    if empty:
        warnings.append(
            f"The test set has no image of {_some(empty)}, so the true worst group may be worse than any figure here."
        )
    if tiny:
        warnings.append(
            f"The test set has fewer than {TINY_GROUP} images of {_some(tiny)}, so figures by group are unreliable."
        )
    return warnings


def _some(names: list[str]) -> str:
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3:,} more groups"
    return text


def worst_mistakes(labels: np.ndarray, predictions: np.ndarray, confidence: np.ndarray, count: int) -> list[int]:
    """The rows that are wrong with most confidence."""
    wrong = np.flatnonzero(labels != predictions)
    surest_first = (-confidence[wrong]).argsort(kind="stable")
    return wrong[surest_first[:count]].tolist()
