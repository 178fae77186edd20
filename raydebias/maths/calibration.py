"""Temperature scaling (Guo et al., 2017)."""

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

LOG10_BOUNDS = (-1.5, 1.5)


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
