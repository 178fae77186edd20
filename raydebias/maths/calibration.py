"""Fits what is left once a model has trained: its temperature (Guo et al., 2017), and its classes' offsets."""

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor
from torch.nn import functional as F

LOG10_BOUNDS = (-1.5, 1.5)
ROUNDING = 1e-3  # More than another runtime moves a logit.


def temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """What to divide held-out logits by, so that their weighted cross-entropy is least."""
    # Platt's smoothing: a few images that are all right do not prove certainty.
    effective = float(weights.sum() ** 2 / weights.square().sum())
    smoothing = 1 / (effective + 2)

    def loss(exponent: float) -> float:
        scaled = logits.double() / 10**exponent
        losses = F.cross_entropy(scaled, labels, reduction="none", label_smoothing=smoothing)
        return float(losses @ weights.double())

    best = minimize_scalar(loss, bounds=LOG10_BOUNDS, method="bounded", options={"xatol": 1e-3})
    return float(10**best.x)


def offsets_for_shares(logits: Tensor, shares: Tensor) -> Tensor:
    """Under which the classes' mean probabilities are these shares."""
    logits = logits.double()

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        moved = logits + torch.from_numpy(offsets)
        value = moved.logsumexp(dim=1).mean().item() - offsets @ shares.numpy()
        return value, (moved.softmax(dim=1).mean(dim=0) - shares).numpy()

    offsets = torch.from_numpy(minimize(loss, -logits.mean(dim=0).numpy(), jac=True, method="L-BFGS-B").x)
    return (offsets - offsets.mean()).float()


def offsets_for_recall(logits: Tensor, label: int, recall: float) -> tuple[Tensor, tuple[float, float]]:
    """From the logits of one class's images. Also the 95% interval of its recall on others like them.

    A new image is as likely to fall in any gap between those, so the recall above the k-th lowest has a Beta law.
    """
    from scipy.stats import beta

    is_own = torch.arange(logits.shape[1]) == label
    leads = logits[:, label] - logits[:, ~is_own].amax(dim=1)
    gaps = len(leads) + 1
    rank = int(gaps * (1 - recall) + 1e-9) or 1
    low, high = beta.interval(0.95, gaps - rank, rank)
    return is_own * (ROUNDING - leads.kthvalue(rank).values), (float(low), float(high))
