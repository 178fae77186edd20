"""The surroundings: all of a picture but its subject."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.models.nuisances.base import Nuisance, Sample
from raydebias.models.subject import SubjectFinder, locate, look_again, stands_out

# A subject is erased with a border of this share of the side, so that no outline of it is left.
BORDER = 0.04


class Surroundings(Nuisance):
    changes_pictures = True

    def __init__(self, finder: SubjectFinder) -> None:
        super().__init__()
        self.finder = finder

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        assert sample.kinds is not None
        return cls(sample.kinds.finder())

    @classmethod
    def load(cls, state: dict[str, Tensor]) -> Self:
        loaded = cls(SubjectFinder(len(state["finder.mean"])))
        loaded.load_state_dict(state)
        return loaded

    def edited(self, sample: Sample) -> Tensor:
        """Each subject, in the surroundings of an image of another class."""
        assert sample.tokens is not None
        masks = locate(sample.images, self.glance(sample.tokens)).masks
        donors = self.donors(sample)
        return swapped(sample.images, masks, sample.images[donors], masks[donors])

    def absence(self, sample: Sample) -> str | None:
        assert sample.tokens is not None
        if stands_out(sample.images, sample.tokens, self.glance(sample.tokens)).double().mean() >= 0.5:
            return None
        return "most of these pictures have no subject that stands out from the rest"

    def donors(self, sample: Sample) -> Tensor:
        return draw_donors(sample.labels, sample.seed)

    def glance(self, tokens: Tensor) -> Tensor:
        return self.finder.scores(tokens)

    def pictures(self, images: Tensor, glance: Tensor, side: int) -> Tensor:
        return look_again(images, glance, side)


def draw_donors(labels: Tensor, seed: int) -> Tensor:
    """For each image, the row of an image of another class, whose surroundings it gets."""
    if len(labels.unique()) < 2:
        raise ValueError("Swapping surroundings needs images of two classes.")
    others = (labels[:, None] != labels).cpu().float()
    return torch.multinomial(others, 1, generator=torch.Generator().manual_seed(seed))[:, 0].to(labels.device)


def swapped(images: Tensor, masks: Tensor, donors: Tensor, donor_masks: Tensor) -> Tensor:
    """Each image's subject, where it was, in its donor's surroundings. Masks are (image, 1, height, width)."""
    return torch.where(masks, images, without_subjects(donors, donor_masks))


def without_subjects(images: Tensor, masks: Tensor) -> Tensor:
    """The colours round each subject, blurred over it. A picture that is all subject becomes grey."""
    reach = max(round(BORDER * images.shape[-1]), 1)
    holes = F.max_pool2d(masks.to(images.dtype), (2 * reach + 1, 1), stride=1, padding=(reach, 0))
    holes = F.max_pool2d(holes, (1, 2 * reach + 1), stride=1, padding=(0, reach))
    return _filled(images * (1 - holes), 1 - holes)


def _filled(colours: Tensor, known: Tensor) -> Tensor:
    """Fills what is not `known` from a copy of half the size, filled likewise. `colours` are weighted by `known`."""
    if max(colours.shape[-2:]) == 1:
        return torch.where(known > 0, colours / known.clamp(min=1e-12), 0.5)
    height, width = colours.shape[-2:]
    half = ((height + 1) // 2, (width + 1) // 2)
    coarse = _filled(F.adaptive_avg_pool2d(colours, half), F.adaptive_avg_pool2d(known, half))
    return colours + (1 - known) * F.interpolate(coarse, colours.shape[-2:], mode="bilinear")
