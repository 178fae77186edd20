"""The surroundings: all of a picture but its subject."""

from typing import Self

from torch import Tensor

from raydebias.models.nuisances.base import Nuisance, Sample
from raydebias.models.subject import SubjectFinder, locate, look_again, stands_out
from raydebias.models.swaps import draw_donors, swapped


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
