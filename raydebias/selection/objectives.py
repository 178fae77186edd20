"""The scores that steer a search. None reads the test split."""

from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor

from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.data.dataset import Split
from raydebias.maths.linear import judging_weights
from raydebias.maths.metrics import group_counts, share

# From which images are right, their labels, which are hard, and the number of classes.
BlindScore = Callable[[Tensor, Tensor, Tensor, int], float]


def validate(
    logits: Tensor, scored: Split, hard: Tensor, objective: Objective, blind_score: BlindScore
) -> tuple[float, dict[str, float]]:
    """The objective, and the accuracies behind it."""
    correct = logits.argmax(dim=1) == scored.labels
    found = {
        "accuracy": share(correct),
        "hard_accuracy": share(correct[hard]),
        "easy_accuracy": share(correct[~hard]),
    }
    scores = {name: value for name, value in found.items() if value is not None}
    if objective in GROUP_OBJECTIVES:
        assert scored.bias is not None
        groups = [right / size for _, _, size, right in group_counts(correct, scored.labels, scored.bias)]
        value = min(groups) if objective == "worst_group" else fmean(groups)
    elif objective == "blind":
        value = blind_score(correct, scored.labels, hard, logits.shape[1])
    else:
        value = scores["accuracy"]
    return value, {f"validation/{name}": score for name, score in scores.items()}


def side_weights(errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> Tensor:
    """As (2, proxy, image): class-balanced weights that sum to 1 over a proxy's errors, and over the rest."""
    weights = torch.stack([errors, ~errors]) * judging_weights(labels, kept, classes).double()
    return weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-12)


def worst_side_accuracy(correct: Tensor, errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> float:
    """The lower of the accuracies on a proxy's errors and on the rest, averaged over the proxies.

    A proxy with fewer errors is nearer to the shortcut, so it counts for more.
    """
    lower = (side_weights(errors, labels, kept, classes) @ correct.double()).min(dim=0).values
    closeness = (errors.double() @ judging_weights(labels, kept, classes).double() + 1e-3).rsqrt()
    return float(lower @ closeness / closeness.sum())
