"""Validation scores, which steer the search, and test scores, which never do."""

from statistics import fmean
from typing import Any

from torch import Tensor

from raydebias.data.dataset import Dataset, Split
from raydebias.maths.metrics import group_counts, share
from raydebias.spec.sections import GROUP_OBJECTIVES, Objective
from raydebias.training.proxy import Proxy


def validate(logits: Tensor, val: Split, proxy: Proxy, objective: Objective) -> tuple[float, dict[str, float]]:
    """The objective, and the accuracies behind it."""
    correct = logits.argmax(dim=1) == val.labels
    hard = proxy.hard("val", val.labels.cpu()).to(correct.device)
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
        value = proxy.blind_score(correct, val.labels, hard, logits.shape[1])
    else:
        value = scores["accuracy"]
    return value, {f"validation/{name}": score for name, score in scores.items()}


def test_scores(predictions: Tensor, test: Split, hard: Tensor, dataset: Dataset) -> dict[str, Any]:
    correct, subsets = predictions == test.labels, {"hard": hard, "easy": ~hard}
    groups = [] if test.bias is None else group_counts(correct, test.labels, test.bias)
    if test.bias is not None and dataset.has_bias("train"):
        conflicting = dataset.conflicting(test.labels, test.bias)
        subsets |= {"conflicting": conflicting, "aligned": ~conflicting & (test.bias >= 0)}
    by_class = [
        (label, -1, size, right) for label, _, size, right in group_counts(correct, test.labels, test.labels * 0)
    ]
    return {
        "test_accuracy": share(correct),
        "test_worst_group_accuracy": min((right / size for _, _, size, right in groups), default=None),
        "test_weighted_accuracy": _weighted_as_in_training(groups, dataset.train),
        **{f"test_{name}_accuracy": share(correct[mask]) for name, mask in subsets.items()},
        **{f"test_{name}_images": int(mask.sum()) for name, mask in subsets.items()},
        "predicted_classes": len(predictions.unique()),
        "test_groups": groups or by_class,
    }


def _weighted_as_in_training(groups: list[tuple[int, int, int, int]], train: Split) -> float | None:
    """What Waterbirds' papers call the average."""
    counted = [] if train.bias is None else group_counts(train.labels >= 0, train.labels, train.bias)
    sizes = {(label, bias): size for label, bias, size, _ in counted}
    weights = [sizes.get((label, bias), 0) for label, bias, _, _ in groups]
    return fmean([right / size for _, _, size, right in groups], weights) if any(weights) else None
