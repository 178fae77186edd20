"""SelecMix's contradicting pairs, and mixing."""

import torch
from torch import Tensor


def contradicting_partners(
    embeddings: Tensor, labels: Tensor, pool_embeddings: Tensor, pool_labels: Tensor, positive: bool
) -> tuple[Tensor, Tensor]:
    """Each image's partner as an index into the pool, and whether it has one.

    A positive is the least similar image of the same class, a negative the most similar of another.
    """
    similarity = embeddings @ pool_embeddings.T
    if positive:
        values, indices = similarity.masked_fill_(labels[:, None] != pool_labels, torch.inf).min(dim=1)
    else:
        values, indices = similarity.masked_fill_(labels[:, None] == pool_labels, -torch.inf).max(dim=1)
    return indices, values.isfinite()


def mix(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Row by row, `weight` of the first and the rest of the second."""
    return torch.lerp(second, first, weight.to(first.dtype).view(-1, *[1] * (first.ndim - 1)))
