"""Whether a proxy's errors look like a shortcut's, or merely like difficult images."""

import math

import torch
from torch import Tensor

# The odds at which evidence starts and at which it is full. docs/selection.md has what they were set on.
DIFFICULT_ODDS = 3.5
SHORTCUT_ODDS = 8.0

# Conflicts are few, so their accuracy is noisy and may not count for more than this.
MAX_BALANCE = 0.7
MAX_BALANCE_IN_FOLDS = 0.9  # Folds hold several times as many as a validation split.


def balance_for(classes: int, in_folds: bool = False) -> float:
    """The weight of the conflicts: their share if the shortcut told nothing about the class."""
    most = MAX_BALANCE_IN_FOLDS if in_folds else MAX_BALANCE
    return min(1 - 1 / classes, most)


def balanced_accuracy(correct: Tensor, labels: Tensor, conflicts: Tensor, balance: float, classes: int) -> float:
    """Accuracy with `balance` of the weight on the conflicts, while each class keeps its share of the whole.

    Otherwise, where one class has all the conflicts, always predicting that class would win.
    """
    cells = labels * 2 + conflicts.long()

    def table(counted: Tensor) -> Tensor:
        """For each class, how many are not conflicts, and how many are."""
        return torch.bincount(counted, minlength=2 * classes).view(-1, 2).cpu().double()

    sizes = table(cells)
    hits = table(cells[correct])
    shares = sizes.sum(dim=1) / len(labels)
    wanted = balance * sizes[:, 1] / sizes[:, 1].sum().clamp(min=1)
    on_conflicts = torch.minimum(wanted, (1 - 1 / classes) * shares)
    on_conflicts = torch.where(sizes[:, 0] > 0, on_conflicts, shares)
    weights = torch.stack([shares - on_conflicts, on_conflicts], dim=1)
    return float((weights * hits / sizes.clamp(min=1)).sum())


def error_odds(probabilities: Tensor, labels: Tensor) -> float:
    """How often the first choice is right, against the second, up to the margin that holds 3/4 of the errors.

    Errors on difficult images lie near the decision boundary, where the two are right about equally
    often. A shortcut's errors lie far from it, among images on which the proxy is otherwise reliable.
    """
    best, choices = probabilities.clamp(min=1e-30).log().topk(2, dim=1)
    margins = best[:, 0] - best[:, 1]
    right = choices == labels[:, None]
    if right[:, 0].all():
        return 0.0
    error_margins = margins[~right[:, 0]]
    first, second = right[margins <= error_margins.quantile(0.75)].sum(dim=0).tolist()
    return first / (second + 2)  # So that a handful of errors proves little.


def shortcut_evidence(odds: float) -> float:
    """From 0, no sign of a shortcut, to 1."""
    excess = math.log(max(odds / DIFFICULT_ODDS, 1))
    return min(excess / math.log(SHORTCUT_ODDS / DIFFICULT_ODDS), 1.0)
