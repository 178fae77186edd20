"""The scores that steer a search. None reads the test split."""

import torch
from torch import Tensor

from raydebias.maths.linear import judging_weights
from raydebias.maths.scorecard import score
from raydebias.selection.recommendation import TARGET_SHARE


def group_score(correct: Tensor, labels: Tensor, bias: Tensor, objective: str) -> float:
    """The lowest, or the mean, accuracy over the groups of class and bias value."""
    card = score(correct.cpu(), labels.cpu(), bias.cpu()).with_bias
    return card.worst.accuracy if objective == "worst_group" else card.group_mean


def target_score(correct: Tensor, labels: Tensor, target: Tensor, classes: int) -> float:
    """Accuracy on the `target` images. They are few and models often tie on them, so the others count a little."""
    on_all = float(judging_weights(labels, labels >= 0, classes).double() @ correct.double())
    if not target.any():
        return on_all
    return TARGET_SHARE * float(correct[target].double().mean()) + (1 - TARGET_SHARE) * on_all


def side_weights(errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> Tensor:
    """As (2, probe, image): class-balanced weights that sum to 1 over a probe's errors, and over the rest."""
    weights = torch.stack([errors, ~errors]) * judging_weights(labels, kept, classes).double()
    return weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-12)


def worst_side_accuracy(correct: Tensor, errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> float:
    """The lower of the accuracies on a probe's errors and on the rest, averaged over the probes.

    A probe with fewer errors is nearer to the shortcut, so it counts for more.
    """
    lower = (side_weights(errors, labels, kept, classes) @ correct.double()).amin(dim=0)
    error_rates = errors.double() @ judging_weights(labels, kept, classes).double()
    closeness = (error_rates + 1e-3).rsqrt()
    return float(lower @ closeness / closeness.sum())
