"""Tells images that contradict the shortcut from mislabelled ones, both of which the proxy gets wrong."""

import torch
from torch import Tensor

# docs/selection.md has what these were set on.
SEEMINGLY_WRONG = 0.2  # On clean data, up to this share of the hard images pass for mislabelled.
FEWEST_LEARNT = 0.2  # Of the conflicts. A judge that learns fewer would cut most of them.
FEWEST_LEARNT_OF_HARD = 0.02  # Twice what chance gives.
SIGNIFICANCE = 0.05


def margins(logits: Tensor, labels: Tensor, predictions: Tensor) -> Tensor:
    """How much a judge prefers each label to the proxy's prediction."""
    return (logits.gather(1, labels[:, None]) - logits.gather(1, predictions[:, None])).squeeze(1)


def mislabelled_below(hard: Tensor, relabelled: Tensor, may_be_all: bool = False) -> float:
    """The margin under which a hard image is more likely mislabelled than not.

    `relabelled` holds the margins of easy images under wrong labels, so it shows what mislabelled ones look like.
    """
    if not len(hard) or not len(relabelled):
        return -torch.inf
    hard, relabelled = hard.sort().values, relabelled.sort().values
    # Half of the mislabelled images lie under this median, and hardly any others do.
    mislabelled = min(2 * int((hard < relabelled.median()).sum()), len(hard))
    bounds = torch.cat([hard, hard.new_tensor([torch.inf])])
    kept = torch.arange(len(hard), -1, -1)
    kept_wrongly = mislabelled * (1 - torch.searchsorted(relabelled, bounds) / len(relabelled))
    best = int((kept - 2 * kept_wrongly)[: len(hard) + may_be_all].argmax())
    return float(bounds[best]) if best else -torch.inf


def screening_pays(hard: Tensor, relabelled: Tensor) -> bool:
    """Whether the margins clearly show both wrong labels and conflicts that the judge has learnt.

    Where the true cue is too difficult for the judge, every conflict looks mislabelled.
    """
    if not len(hard) or not len(relabelled):
        return False
    quartile, median, top = relabelled.quantile(relabelled.new_tensor([0.25, 0.5, 0.99]))
    # A quarter of the mislabelled images lie under that quartile, and few conflicts do.
    has_wrong_labels = _clearly_above(hard < quartile, SEEMINGLY_WRONG / 4)
    conflicts = 1 - 2 * float((hard < median).float().mean())
    has_learnt = _clearly_above(hard > top, max(FEWEST_LEARNT * conflicts, FEWEST_LEARNT_OF_HARD))
    return has_wrong_labels and has_learnt


def _clearly_above(flags: Tensor, share: float) -> bool:
    from scipy.stats import binomtest  # Only the proxy's job pays for this import.

    return bool(binomtest(int(flags.sum()), len(flags), share, alternative="greater").pvalue < SIGNIFICANCE)
