"""Tells images that are unlike the training images, by how near a pretrained backbone's features lie to theirs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.maths.linear import in_turn

NEIGHBOURS = 5
# The share of images like the training ones that is flagged all the same.
FALSE_ALARMS = 0.01
# A model keeps the features of some training images, at a byte for each number.
MOST_REFERENCES = 2000
MOST_BYTES = 900_000
FEWEST_REFERENCES = 20


class Familiarity(nn.Module):
    references: Tensor  # (image, feature), as int8. Only their directions count.
    threshold: Tensor

    def __init__(self, references: Tensor, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("references", references)
        self.register_buffer("threshold", threshold)

    @classmethod
    def fit(cls, features: Tensor, units: Tensor, target: Tensor | None = None) -> "Familiarity | None":
        """None for too few images. Those of one unit are copies or share an id, so they do not vouch for each other.

        `target` images do not set the threshold. Few are near them, so they would lower it until nothing is flagged.
        """
        features = features.float().cpu()
        largest = features.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)
        fitted = cls((127 * features / largest).round().to(torch.int8), torch.zeros(()))
        related = units[:, None] == units
        judged = (~related).sum(dim=1) >= NEIGHBOURS
        if target is not None and (judged & ~target).sum() >= FEWEST_REFERENCES:
            judged &= ~target
        if judged.sum() < FEWEST_REFERENCES:
            return None
        likeness = _nearest(fitted.cosines(features).masked_fill(related, -1))
        fitted.threshold = likeness[judged].quantile(FALSE_ALARMS, interpolation="lower")
        return fitted

    @classmethod
    def load(cls, state: Mapping[str, Tensor]) -> "Familiarity | None":
        return cls(state["references"], state["threshold"]) if state else None

    def cosines(self, features: Tensor) -> Tensor:
        """As (image, reference)."""
        return F.normalize(features) @ F.normalize(self.references.to(features.dtype)).T

    def likeness(self, features: Tensor) -> Tensor:
        return _nearest(self.cosines(features))

    def forward(self, features: Tensor) -> Tensor:
        """Which images are unfamiliar."""
        return self.likeness(features) < self.threshold


def _nearest(cosines: Tensor) -> Tensor:
    return cosines.topk(NEIGHBOURS, dim=1).values.mean(dim=1)


def reference_rows(labels: Tensor, first: Tensor, width: int, most: int = MOST_REFERENCES) -> Tensor:
    """Rising rows, from each class alike, so that a rare class is familiar too. `first` marks rows to prefer."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    ordered = shuffled[in_turn(labels[shuffled].tolist())]
    ordered = torch.cat([ordered[first[ordered]], ordered[~first[ordered]]])
    return ordered[: min(most, MOST_BYTES // width)].sort().values
