"""Temperature scaling (Guo et al., 2017)."""

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURES = torch.logspace(-1.5, 1.5, 61).tolist()


def temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """What to divide held-out logits by, so that their weighted cross-entropy is least."""
    # Platt's smoothing: a few images that are all right do not prove certainty.
    effective = float(weights.sum() ** 2 / weights.square().sum())
    losses = (
        F.cross_entropy(logits.float() / each, labels, reduction="none", label_smoothing=1 / (effective + 2))
        for each in TEMPERATURES
    )
    return TEMPERATURES[int(torch.stack([loss @ weights.float() for loss in losses]).argmin())]
