"""SelecMix's contradicting pairs, and mixing."""

import torch
from torch import Tensor

LARGEST_AUTO_POOL = 4096  # Pairing costs the square of the pool.


def contradicting_partners(
    embeddings: Tensor, labels: Tensor, pool_embeddings: Tensor, pool_labels: Tensor, classes: int, positive: bool
) -> tuple[Tensor, Tensor]:
    """Each image's partner as an index into the pool, and whether it has one.

    A positive is the least similar image of the same class, a negative the most similar of another.
    """
    # The mask is built once for each class and copied, which is far quicker than comparing every pair.
    same = torch.arange(classes, device=labels.device)[:, None] == pool_labels
    masks = torch.where(same == positive, 0, -torch.inf).to(embeddings.dtype)
    sign = -1 if positive else 1
    scores = masks.index_select(0, labels).addmm_(embeddings, pool_embeddings.T, alpha=sign)
    # NumPy's argmax is vectorised, and torch's on the CPU is not.
    indices = torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(dim=1)
    return indices, scores.gather(1, indices[:, None]).squeeze(1).isfinite()


def pool_for(conflicts: Tensor, classes: int) -> int:
    """A pool with one conflict of each class. A smaller one often has none, and a larger one wastes most."""
    count = max(int(conflicts.sum()), 1)
    pool = round(classes * len(conflicts) / count)
    return min(max(pool, 2), LARGEST_AUTO_POOL)


def mix(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Row by row, `weight` of the first and the rest of the second."""
    shape = (-1,) + (1,) * (first.ndim - 1)
    return torch.lerp(second, first, weight.to(first.dtype).view(shape))
