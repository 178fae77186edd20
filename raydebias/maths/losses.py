"""Losses, each from logits or unit vectors."""

import torch
from torch import Tensor
from torch.nn import functional as F


def generalized_cross_entropy(logits: Tensor, labels: Tensor, q: float) -> Tensor:
    """Each row's cross-entropy times its detached p^q, which favours images that are already easy."""
    losses = F.cross_entropy(logits, labels, reduction="none")
    return losses * (-q * losses.detach()).exp()


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's. The logits may have a leading axis of trials, with or without one on the labels."""
    return F.cross_entropy(logits.movedim(-1, 1), labels.expand(logits.shape[:-1]), reduction="none")


def mixed_cross_entropy(logits: Tensor, first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Cross-entropy against `weight` of the first labels and the rest of the second. The mean is over rows alone."""
    return torch.lerp(cross_entropies(logits, second), cross_entropies(logits, first), weight).mean(dim=-1)


def generalized_contrastive(embeddings: Tensor, labels: Tensor, temperature: float, q: float) -> Tensor:
    """SelecMix's GSC loss on unit vectors; q = 0 is the supervised contrastive loss.

    An image with no other of its class in the batch adds nothing.
    """
    if len(labels) < 2:
        return embeddings.sum() * 0
    # Finite, so that the diagonal's weight of 0 removes it with no further pass.
    similarity = ((embeddings / temperature) @ embeddings.T).fill_diagonal_(torch.finfo(embeddings.dtype).min / 2)
    log_p = similarity.log_softmax(dim=1)
    with torch.no_grad():
        positive = (labels[:, None] == labels).to(log_p.dtype).fill_diagonal_(0)
        positive /= positive.sum(dim=1, keepdim=True).clamp(min=1)
        weights = (q * log_p).exp_().mul_(positive)
    return -(weights * log_p).sum() / len(labels)


def mean_of_worst(losses: Tensor, share: float) -> Tensor:
    """CVaR: the mean of the largest `share` of the losses, where the last one may count in part."""
    count = share * len(losses)
    weights = (count - torch.arange(len(losses), dtype=losses.dtype, device=losses.device)).clamp(0, 1)
    return losses.sort(descending=True, stable=True).values @ weights / count


def group_robust(losses: Tensor, groups: Tensor, log_weights: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
    """Group DRO's loss, and the groups' new log weights. A group that the batch lacks has a loss of 0."""
    means = torch.zeros_like(log_weights).scatter_reduce(0, groups, losses, "mean", include_self=False)
    log_weights = (log_weights + step_size * means.detach()).log_softmax(dim=0)
    return log_weights.exp() @ means, log_weights
