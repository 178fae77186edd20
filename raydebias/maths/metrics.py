"""Accuracies of subsets and groups."""

import torch
from torch import Tensor


def share(mask: Tensor) -> float | None:
    """The share of true entries, or None where there are no entries."""
    return int(mask.sum()) / len(mask) if len(mask) else None


def group_counts(correct: Tensor, labels: Tensor, bias: Tensor) -> list[tuple[int, int, int, int]]:
    """(class, bias value, images, correct ones) for each pair that occurs. A bias of -1 is unknown."""
    known = bias >= 0
    if not known.any():
        return []
    width = int(bias.max()) + 1
    groups, index, sizes = (labels * width + bias)[known].unique(return_inverse=True, return_counts=True)
    right = torch.bincount(index[correct[known]], minlength=len(groups))
    counts = []
    for group, size, hits in zip(groups.tolist(), sizes.tolist(), right.tolist(), strict=True):
        label, value = divmod(group, width)
        counts.append((label, value, size, hits))
    return counts
