"""Tells images that contradict the shortcut from mislabelled ones, both of which the proxy gets wrong."""

import torch
from torch import Tensor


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
