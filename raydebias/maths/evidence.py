"""What a proxy's errors show: a shortcut, or wrong labels."""

import math

import torch
from torch import Tensor

# The odds at which evidence starts and at which it is full. On 24 data sets made from digits, CIFAR-10 and BAR, no
# shortcut gave 1.2 to 3.6, a weak one 1.5 to 4.1, and one that the proxy learns 11 to 123. Wrong labels alone gave 5.9.
DIFFICULT_ODDS = 3.5
SHORTCUT_ODDS = 8.0

# Conflicts are few, so their accuracy is noisy and may not count for more than this.
MAX_BALANCE = 0.7
MAX_BALANCE_IN_FOLDS = 0.9  # Folds hold several times as many as a validation split.
# These were set on coloured digits with 0 to 5% wrong labels, and on Corrupted CIFAR-10, which the MLP cannot learn.
SEEMINGLY_WRONG = 0.2  # On clean data, up to this share of the conflicts pass for mislabelled.
FEWEST_LEARNT = 0.2  # Of the real conflicts. A judge that learns fewer would cut most of them.
FEWEST_LEARNT_OF_ALL = 0.02  # Of all conflicts: twice what chance gives.
SIGNIFICANCE = 0.05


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


def margins(logits: Tensor, labels: Tensor, predictions: Tensor) -> Tensor:
    """How much a judge prefers each label to the proxy's prediction."""
    return (logits.gather(1, labels[:, None]) - logits.gather(1, predictions[:, None])).squeeze(1)


def mislabelled_below(conflict_margins: Tensor, relabelled: Tensor, may_be_all: bool = False) -> float:
    """The margin under which a conflict is more likely mislabelled than not.

    `relabelled` holds the margins of other images under wrong labels, so it shows what mislabelled ones look like.
    """
    if not len(conflict_margins) or not len(relabelled):
        return -torch.inf
    conflict_margins = conflict_margins.sort().values
    relabelled = relabelled.sort().values
    # Half of the mislabelled images lie under this median, and hardly any others do.
    mislabelled = min(2 * int((conflict_margins < relabelled.median()).sum()), len(conflict_margins))
    bounds = torch.cat([conflict_margins, conflict_margins.new_tensor([torch.inf])])
    kept = torch.arange(len(conflict_margins), -1, -1)
    kept_wrongly = mislabelled * (1 - torch.searchsorted(relabelled, bounds) / len(relabelled))
    gains = kept - 2 * kept_wrongly
    if not may_be_all:
        gains = gains[:-1]  # The last bound keeps nothing.
    best = int(gains.argmax())
    return float(bounds[best]) if best else -torch.inf


def screening_pays(conflict_margins: Tensor, relabelled: Tensor) -> bool:
    """Whether the margins clearly show both wrong labels and real conflicts that the judge has learnt.

    Where the true cue is too difficult for the judge, every conflict looks mislabelled.
    """
    if not len(conflict_margins) or not len(relabelled):
        return False
    quartile, median, top = relabelled.quantile(relabelled.new_tensor([0.25, 0.5, 0.99]))
    # A quarter of the mislabelled images lie under that quartile, and few real conflicts do.
    has_wrong_labels = _clearly_above(conflict_margins < quartile, SEEMINGLY_WRONG / 4)
    real_share = 1 - 2 * float((conflict_margins < median).float().mean())
    has_learnt = _clearly_above(conflict_margins > top, max(FEWEST_LEARNT * real_share, FEWEST_LEARNT_OF_ALL))
    return has_wrong_labels and has_learnt


def _clearly_above(flags: Tensor, share: float) -> bool:
    from scipy.stats import binomtest  # Only the proxy's job pays for this import.

    return bool(binomtest(int(flags.sum()), len(flags), share, alternative="greater").pvalue < SIGNIFICANCE)
