"""A final run's test scores, which steer nothing. In their names, `hard` is the proxy's conflicts."""

import io
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.data.dataset import Dataset, Split
from raydebias.maths.metrics import group_counts, share

Group = tuple[int, int, int, int]  # Class, bias value, images, correct.


def per_image(predictions: Tensor, confidence: Tensor, test: Split, conflicts: Tensor, dataset: Dataset) -> bytes:
    """What a paired comparison of two models needs, as an .npz file."""
    columns = {
        "predictions": predictions,
        "confidence": confidence,
        "labels": test.labels,
        "bias": dataset.bias_or_unknown("test"),
        "hard": conflicts,
    }
    arrays: dict[str, Any] = {name: column.cpu().numpy() for name, column in columns.items()}
    data = io.BytesIO()
    np.savez_compressed(data, units=dataset.units("test"), **arrays)
    return data.getvalue()


def test_scores(predictions: Tensor, test: Split, conflicts: Tensor, dataset: Dataset) -> dict[str, Any]:
    correct = predictions == test.labels
    subsets = {"hard": conflicts, "easy": ~conflicts}
    if test.bias is not None and dataset.has_bias("train"):
        true_conflicts = dataset.true_conflicts(test.labels, test.bias)
        subsets["conflicting"] = true_conflicts
        subsets["aligned"] = ~true_conflicts & (test.bias >= 0)
    counted = _groups(correct, test)
    groups = [] if test.bias is None else counted
    accuracies = [right / size for _, _, size, right in groups]
    return {
        "test_accuracy": share(correct),
        "test_worst_group_accuracy": min(accuracies, default=None),
        "test_group_mean_accuracy": fmean(accuracies) if accuracies else None,
        "test_weighted_accuracy": _weighted_as_in_training(groups, dataset),
        **{f"test_{name}_accuracy": share(correct[mask]) for name, mask in subsets.items()},
        **{f"test_{name}_images": int(mask.sum()) for name, mask in subsets.items()},
        "predicted_classes": len(predictions.unique()),
        "test_groups": counted,
    }


def _groups(correct: Tensor, test: Split) -> list[Group]:
    bias = torch.full_like(test.labels, -1) if test.bias is None else test.bias
    # Shifted by one, so that a class's images with no bias value are a group too.
    shifted = group_counts(correct, test.labels, bias + 1)
    return [(label, value - 1, size, right) for label, value, size, right in shifted]


def _weighted_as_in_training(groups: list[Group], dataset: Dataset) -> float | None:
    """What Waterbirds' papers call the average."""
    labels = dataset.labels("train")
    values = dataset.bias("train")
    if values is None:
        return None
    sizes = {(label, bias): size for label, bias, size, _ in group_counts(labels >= 0, labels, values)}
    weights = [sizes.get((label, bias), 0) for label, bias, _, _ in groups]
    if not any(weights):
        return None
    return fmean([right / size for _, _, size, right in groups], weights)
