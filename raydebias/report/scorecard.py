"""One model's accuracy by class and by group, with intervals, and its confusion matrix."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from raydebias.maths.scorecard import Group, Scorecard, score
from raydebias.wording.evaluation import NO_VALUE

TINY_GROUP = 20
SHOWN_CONFUSIONS = 10
MOST_CURVES = 40
# An image's answer out of fold counts this much: the folds' models share labels, and each lacks some.
OUT_OF_FOLD_WORTH = 3 / 4


def describe_scores(
    labels: np.ndarray, predictions: np.ndarray, bias: np.ndarray, classes: Sequence[str], values: Sequence[str]
) -> dict[str, Any]:
    """As plain JSON values."""
    card = score(labels == predictions, labels, bias)

    def named(group: Group) -> dict[str, Any]:
        return {"label": classes[group.label], "bias": values[group.bias] if group.bias >= 0 else None} | counts_of(
            group
        )

    confusion = np.bincount(labels * len(classes) + predictions, minlength=len(classes) ** 2)
    confusion = confusion.reshape(len(classes), len(classes))
    present = [{group.label for group in card.groups}, {group.bias for group in card.with_bias.groups}]
    return counts_of(card) | {
        "worst_group_accuracy": card.worst.accuracy,
        "group_mean_accuracy": card.group_mean,
        "worst_group": named(card.worst),
        "groups": list(map(named, card.groups)),
        "classes": [{"label": classes[group.label]} | counts_of(group) for group in card.by_class.groups],
        "confusion": {"classes": list(classes), "counts": confusion.tolist()},
        "common_confusions": _common_confusions(confusion, classes),
        "warnings": thin_groups(card, classes, values, itertools.product(*map(sorted, present))),
    }


def by_class(
    labels: np.ndarray, predictions: np.ndarray, scores: np.ndarray | None, classes: Sequence[str]
) -> dict[str, dict[str, float | None]]:
    """Each class against the others. A figure is None where it has nothing to count."""
    from sklearn.metrics import roc_auc_score

    found = {}
    for label, name in enumerate(classes):
        own = labels == label
        called = predictions == label
        has_both = own.any() and not own.all()
        found[name] = {
            "recall": float(called[own].mean()) if own.any() else None,
            "precision": float(own[called].mean()) if called.any() else None,
            "auc": float(roc_auc_score(own, scores[:, label])) if has_both and scores is not None else None,
        }
    return found


def curves(labels: np.ndarray, scores: np.ndarray | None, classes: Sequence[str]) -> dict[str, list[float]]:
    """For each class, the precision at which it first reaches a recall of 1%, 2% and so on."""
    from sklearn.metrics import precision_recall_curve

    present = np.unique(labels)
    if scores is None or not 1 < len(present) <= MOST_CURVES:
        return {}
    found = {}
    for label in present:
        precision, recall, _ = (each[::-1] for each in precision_recall_curve(labels == label, scores[:, label]))
        found[classes[label]] = precision[recall.searchsorted(np.arange(1, 101) / 100 - 1e-9)].tolist()
    return found


def _common_confusions(confusion: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    wrong = confusion - np.diag(np.diag(confusion))
    commonest_first = (-wrong).argsort(axis=None, kind="stable")
    found = []
    for cell in commonest_first[:SHOWN_CONFUSIONS]:
        true, taken = divmod(int(cell), len(classes))
        if wrong[true, taken]:
            found.append({"label": classes[true], "prediction": classes[taken], "images": int(wrong[true, taken])})
    return found


def counts_of(scored: Scorecard | Group) -> dict[str, Any]:
    interval = wilson_interval(scored.correct, scored.images)
    return {"images": scored.images, "correct": scored.correct, "accuracy": scored.accuracy, "interval": interval}


def wilson_interval(right: int, count: int) -> list[float]:
    """At 95%."""
    from scipy.stats import binomtest  # Half a second, which `status` pays only once there is a verdict.

    return [float(end) for end in binomtest(right, count).proportion_ci(method="wilson")]


def balanced_interval(card: Scorecard, units: int, choices: int) -> tuple[float, float]:
    """Of the mean over groups, at 95%. For the best of some `choices`, Bonferroni's rule widens the lower end."""
    from scipy.stats import beta

    # As many independent images of one group would make a mean as sure.
    count = len(card.groups) ** 2 / sum(1 / group.images for group in card.groups) * units / card.images
    count *= OUT_OF_FOLD_WORTH
    right = card.group_mean * count
    wrong = count - right
    low = beta.ppf(0.025 / choices, right, wrong + 1) if right else 0
    high = beta.ppf(0.975, right + 1, wrong) if wrong else 1
    return float(low), float(high)


def thin_groups(
    card: Scorecard, classes: Sequence[str], values: Sequence[str], expected: Iterable[tuple[int, ...]]
) -> list[str]:
    """Warnings where the `expected` pairs of class and bias value have too few images for the figures to hold."""
    if not card.with_bias:
        return []
    sizes = dict.fromkeys(expected, 0) | {(group.label, group.bias): group.images for group in card.groups}
    counts = {f"{classes[label]} with {[*values, NO_VALUE][bias]}": size for (label, bias), size in sizes.items()}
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
