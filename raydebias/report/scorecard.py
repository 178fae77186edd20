"""One model's accuracy by class and by group, with intervals, and its confusion matrix."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

Z_95 = 1.96
TINY_GROUP = 20
SHOWN_CONFUSIONS = 10
NO_VALUE = "no bias value"


def scorecard(
    labels: np.ndarray, predictions: np.ndarray, bias: np.ndarray, classes: Sequence[str], values: Sequence[str]
) -> dict[str, Any]:
    """Plain JSON values. `bias` is -1 where unknown, and those images of a class are a group too."""
    correct = labels == predictions
    pairs, index = np.unique(np.stack([labels, bias], axis=1), axis=0, return_inverse=True)
    groups = [
        {"label": classes[label], "bias": values[value] if value >= 0 else None} | _counted(correct[index == at])
        for at, (label, value) in enumerate(pairs.tolist())
    ]
    worst = min(groups, key=lambda group: group["accuracy"])
    confusion = np.bincount(labels * len(classes) + predictions, minlength=len(classes) ** 2).reshape(len(classes), -1)
    wrong = confusion - np.diag(np.diag(confusion))
    common = (divmod(int(at), len(classes)) for at in (-wrong).argsort(axis=None, kind="stable")[:SHOWN_CONFUSIONS])
    known = [classes[label] for label in np.unique(labels)], [values[value] for value in np.unique(bias[bias >= 0])]
    return _counted(correct) | {
        "worst_group_accuracy": worst["accuracy"],
        "group_mean_accuracy": fmean(group["accuracy"] for group in groups),
        "worst_group": worst,
        "groups": groups,
        "classes": [{"label": classes[label]} | _counted(correct[labels == label]) for label in np.unique(labels)],
        "confusion": {"classes": list(classes), "counts": confusion.tolist()},
        "common_confusions": [
            {"label": classes[true], "prediction": classes[taken], "images": int(wrong[true, taken])}
            for true, taken in common
            if wrong[true, taken]
        ],
        "warnings": thin_groups({(g["label"], g["bias"]): g["images"] for g in groups}, *known),
    }


def group_name(group: dict[str, Any], card: dict[str, Any]) -> str:
    """Where no bias value is known, a group is a whole class."""
    if not any(each["bias"] for each in card["groups"]):
        return group["label"]
    return f"{group['label']} with {group['bias'] or NO_VALUE}"


def _counted(correct: np.ndarray) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    count, right = len(correct), int(correct.sum())
    middle = (right + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * (right * (count - right) / count + Z_95**2 / 4) ** 0.5 / (count + Z_95**2)
    interval = [max(middle - half, 0), min(middle + half, 1)]
    return {"images": count, "correct": right, "accuracy": right / count, "interval": interval}


def thin_groups(
    sizes: Mapping[tuple[str, str | None], int], classes: Sequence[str], values: Sequence[str]
) -> list[str]:
    """Warnings where there are too few images of a class and bias value for the figures by group to hold."""
    counts = {f"{name} with {value}": sizes.get((name, value), 0) for name in classes for value in values}
    if values:
        counts |= {f"{name} with {NO_VALUE}": size for (name, value), size in sizes.items() if value is None}
    empty = [name for name, size in counts.items() if not size]
    tiny = [f"{name} ({size})" for name, size in counts.items() if 0 < size < TINY_GROUP]
    kinds = {
        "The test set has no image of {}, so the true worst group may be worse than any figure here.": empty,
        f"The test set has fewer than {TINY_GROUP} images of {{}}, so figures by group are unreliable.": tiny,
    }
    return [text.format(_some(names)) for text, names in kinds.items() if names]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more groups" if len(names) > 3 else "")


def worst_mistakes(labels: np.ndarray, predictions: np.ndarray, confidence: np.ndarray, count: int) -> list[int]:
    """The rows that are wrong with most confidence."""
    wrong = np.flatnonzero(labels != predictions)
    return wrong[(-confidence[wrong]).argsort(kind="stable")][:count].tolist()
