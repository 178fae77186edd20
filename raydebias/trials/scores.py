"""A final run's test scores, which steer nothing."""

import io
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.data.dataset import Dataset, Split
from raydebias.maths.metrics import group_counts, share


def per_image(predictions: Tensor, confidence: Tensor, test: Split, hard: Tensor, dataset: Dataset) -> bytes:
    """What a paired comparison of two models needs, as an .npz file."""
    bias = dataset.bias_or_unknown("test")
    columns = {"predictions": predictions, "confidence": confidence, "labels": test.labels, "bias": bias, "hard": hard}
    arrays: dict[str, Any] = {name: column.cpu().numpy() for name, column in columns.items()}
    np.savez_compressed(data := io.BytesIO(), units=dataset.units("test"), **arrays)
    return data.getvalue()


def test_scores(predictions: Tensor, test: Split, hard: Tensor, dataset: Dataset) -> dict[str, Any]:
    correct, subsets = predictions == test.labels, {"hard": hard, "easy": ~hard}
    bias = torch.full_like(test.labels, -1) if test.bias is None else test.bias
    # Shifted by one, so that a class's images with no bias value are a group too.
    shifted = group_counts(correct, test.labels, bias + 1)
    counted = [(label, value - 1, size, right) for label, value, size, right in shifted]
    groups = [] if test.bias is None else counted
    if test.bias is not None and dataset.has_bias("train"):
        conflicting = dataset.conflicting(test.labels, test.bias)
        subsets |= {"conflicting": conflicting, "aligned": ~conflicting & (test.bias >= 0)}
    return {
        "test_accuracy": share(correct),
        "test_worst_group_accuracy": min((right / size for _, _, size, right in groups), default=None),
        "test_group_mean_accuracy": fmean(right / size for _, _, size, right in groups) if groups else None,
        "test_weighted_accuracy": _weighted_as_in_training(groups, dataset),
        **{f"test_{name}_accuracy": share(correct[mask]) for name, mask in subsets.items()},
        **{f"test_{name}_images": int(mask.sum()) for name, mask in subsets.items()},
        "predicted_classes": len(predictions.unique()),
        "test_groups": counted,
    }


def _weighted_as_in_training(groups: list[tuple[int, int, int, int]], dataset: Dataset) -> float | None:
    """What Waterbirds' papers call the average."""
    labels, values = dataset.labels("train"), dataset.bias("train")
    counted = [] if values is None else group_counts(labels >= 0, labels, values)
    sizes = {(label, bias): size for label, bias, size, _ in counted}
    weights = [sizes.get((label, bias), 0) for label, bias, _, _ in groups]
    return fmean([right / size for _, _, size, right in groups], weights) if any(weights) else None
