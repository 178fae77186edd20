"""Weights and priors that undo a shortcut's hold on the training set."""

import torch
from torch import Tensor


def pair_counts(first: Tensor, second: Tensor, rows: int, columns: int) -> Tensor:
    return torch.bincount(first * columns + second, minlength=rows * columns).view(rows, columns).double()


def boost_for(conflicts: Tensor, share: float) -> float:
    """How many times as often as the others the conflicts must be drawn, to make up at least `share`."""
    count = int(conflicts.sum())
    if count == 0:
        return 1
    return max(share / (1 - share) * (len(conflicts) - count) / count, 1)


def log_class_given(predictions: Tensor, labels: Tensor, classes: int, smoothing: float, boost: float = 1) -> Tensor:
    """log p(class | prediction), with a row for each prediction, when its errors are drawn `boost` times as often."""
    counts = pair_counts(predictions, labels, classes, classes) + smoothing
    counts *= torch.full_like(counts, boost).fill_diagonal_(1)
    return (counts / counts.sum(dim=1, keepdim=True)).log()


def class_maxima(losses: Tensor, labels: Tensor, before: Tensor) -> Tensor:
    """For each row of `losses` and each class, the largest of them and of `before`."""
    return before.scatter_reduce(1, labels.expand(len(losses), -1), losses, "amax")


def relative_difficulty(losses: Tensor, labels: Tensor, largest: Tensor) -> Tensor:
    """b / (b + d), where `losses` holds b and d, each scaled by its class's `largest`."""
    biased, debiased = losses / largest.clamp(min=1e-12)[:, labels]
    return biased / (biased + debiased + 1e-8)


def repair_objective(mass: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted cross-entropy of a classifier on the bias, and the bias that it shows: 1 − that / entropy.

    Both arguments have a row for each bias value and a column for each class.
    """
    shares = mass / mass.sum()
    loss = -(shares * logits.log_softmax(dim=1)).sum()
    classes = shares.sum(dim=0)
    entropy = -(classes * classes.clamp(min=1e-300).log()).sum()
    return loss, 1 - loss / entropy


@torch.enable_grad()
def repair_weights(labels: Tensor, bias: Tensor, steps: int, lr: float) -> Tensor:
    """Each image's REPAIR weight. Images of one class and bias value get equal gradients, so they share one."""
    counts = pair_counts(bias, labels, int(bias.max()) + 1, int(labels.max()) + 1)
    omega = torch.zeros_like(counts, requires_grad=True)
    logits = torch.zeros_like(counts, requires_grad=True)
    optimizer = torch.optim.Adam([omega, logits], lr)
    for _ in range(steps):
        loss, shown = repair_objective(counts * omega.sigmoid(), logits)
        (logits.grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (omega.grad,) = torch.autograd.grad(shown, omega)
        optimizer.step()
    return omega.detach().sigmoid()[bias, labels]
