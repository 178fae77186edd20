"""Measures of how much features or logits tell about the shortcut."""

import torch
from torch import Tensor


def hsic(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    """The unbiased estimator of HSIC with RBF kernels (Song et al., 2012). It needs four rows."""
    count = len(first)
    if count < 4:
        return (first.sum() + second.sum()) * 0
    left = _rbf_without_diagonal(first, sigma)
    right = _rbf_without_diagonal(second, sigma)
    left_sums = left.sum(dim=0)
    right_sums = right.sum(dim=0)
    total = (left * right).sum() + left_sums.sum() * right_sums.sum() / ((count - 1) * (count - 2))
    return (total - 2 * left_sums @ right_sums / (count - 2)) / (count * (count - 3))


def _rbf_without_diagonal(rows: Tensor, sigma: float) -> Tensor:
    squares = rows.square().sum(dim=1)
    exponent = (rows @ rows.T - (squares[:, None] + squares) / 2) / sigma**2
    return exponent.fill_diagonal_(-torch.inf).exp()


def entanglement_terms(vectors: Tensor, labels: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """EnD's terms on unit vectors, each 0 where the batch has no such pair.

    The mean |cos| within a bias value, and the mean of (1 − cos) / 2 within a class across bias values.
    """
    cosines = vectors @ vectors.T
    same_bias = bias[:, None] == bias
    across = (labels[:, None] == labels) & ~same_bias
    within = same_bias.fill_diagonal_(False)
    together = (cosines.abs() * within).sum() / within.sum().clamp(min=1)
    apart = ((1 - cosines) / 2 * across).sum() / across.sum().clamp(min=1)
    return together, apart


def co_occurrence(images: Tensor, levels: int) -> Tensor:
    """For each image, the soft share of each pair of grey levels among horizontal neighbours, flattened."""
    grey = images.mean(dim=1, keepdim=True) * (levels - 1)
    centres = torch.arange(levels, dtype=grey.dtype, device=grey.device).view(1, -1, 1, 1)

    def memberships(side: Tensor) -> Tensor:
        """max(1 − |grey − level|, 0), in place, as (image, level, pixel)."""
        return (side - centres).abs_().neg_().add_(1).relu_().flatten(2)

    left = memberships(grey[..., :-1])
    right = memberships(grey[..., 1:])
    return (left @ right.mT).flatten(1) / left.shape[2]


def residual(values: Tensor, regressors: Tensor, ridge: float) -> Tensor:
    """`values` less their ridge least-squares fit, over the rows, by `regressors`."""
    identity = torch.eye(regressors.shape[1], dtype=values.dtype, device=values.device)
    fit = torch.linalg.solve_ex(regressors.T @ regressors + ridge * identity, regressors.T @ values).result
    return values - regressors @ fit
