"""Tells real conflicts from mislabelled images, both of which the proxy gets wrong."""

import torch
from torch import Tensor

# docs/selection.md has what these were set on.
SEEMINGLY_WRONG = 0.2  # On clean data, up to this share of the conflicts pass for mislabelled.
FEWEST_LEARNT = 0.2  # Of the real conflicts. A judge that learns fewer would cut most of them.
FEWEST_LEARNT_OF_ALL = 0.02  # Of all conflicts: twice what chance gives.
SIGNIFICANCE = 0.05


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
