"""Validation scores, which steer the search, and test scores, which never do."""

from statistics import fmean
from typing import Any

from torch import Tensor

from raydebias.data.dataset import Dataset, Split
from raydebias.maths.metrics import group_counts, share
from raydebias.spec.sections import GROUP_OBJECTIVES, Objective


def validate(predictions: Tensor, val: Split, hard: Tensor, objective: Objective) -> tuple[float, dict[str, float]]:
    """The objective, and the accuracies behind it. `hard` marks the images that contradict the shortcut."""
    correct = predictions == val.labels
    found = {
        "accuracy": share(correct),
        "hard_accuracy": share(correct[hard]),
        "easy_accuracy": share(correct[~hard]),
    }
    scores = {name: value for name, value in found.items() if value is not None}
    if objective in GROUP_OBJECTIVES:
        assert val.bias is not None
        groups = [right / size for _, _, size, right in group_counts(correct, val.labels, val.bias)]
        value = min(groups) if objective == "worst_group" else fmean(groups)
    elif objective == "blind":
        value = fmean(scores[name] for name in ("hard_accuracy", "easy_accuracy") if name in scores)
    else:
        value = scores["accuracy"]
    return value, {f"validation/{name}": score for name, score in scores.items()}


def test_scores(predictions: Tensor, test: Split, hard: Tensor, dataset: Dataset) -> dict[str, Any]:
    correct = predictions == test.labels
    groups, conflicting = [], None
    if test.bias is not None:
        groups = group_counts(correct, test.labels, test.bias)
        conflicting = share(correct[dataset.conflicting(test.labels, test.bias)])
    return {
        "test_accuracy": share(correct),
        "test_conflicting_accuracy": conflicting,
        "test_worst_group_accuracy": min((right / size for _, _, size, right in groups), default=None),
        "test_hard_accuracy": share(correct[hard]),
        "test_easy_accuracy": share(correct[~hard]),
        "predicted_classes": len(predictions.unique()),
        "test_groups": groups or group_counts(correct, test.labels, test.labels * 0),
    }
