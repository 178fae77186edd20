"""The contract of a nuisance: something in a picture that should not decide its class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from torch import Tensor, nn

from raydebias.models.patch_kinds import PatchKinds


@dataclass(frozen=True)
class Sample:
    """Some images of every class."""

    images: Tensor  # Float RGB in [0, 1].
    labels: Tensor
    tokens: Tensor | None  # (image, row, column, channel), from a backbone whose last block is a grid.
    kinds: PatchKinds | None  # Of those tokens, or as a user has corrected them.
    seed: int = 0  # Of its first image's edit. The others count on from there.


class Nuisance(nn.Module, ABC):
    """It makes edited copies that measure reliance, and takes itself out of the pictures or of their features.

    All that it has learnt is in buffers, which become part of the saved model.
    """

    changes_pictures: ClassVar[bool] = False  # From a first look with a pretrained backbone, which gives the tokens.
    pairs: ClassVar[int] = 0  # How many images and edited copies `fit_features` needs, where it has one.

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        """Enough to edit pictures, and to change them. `sample` is of training images."""
        return cls()

    @classmethod
    @abstractmethod
    def load(cls, state: dict[str, Tensor]) -> Self:
        """From its `state_dict`."""

    @abstractmethod
    def edited(self, sample: Sample) -> Tensor:
        """The sample's images, with this alone changed."""

    def absence(self, sample: Sample) -> str | None:
        """Why these images have none of it, so that an edit would only spoil them."""
        return None

    def donors(self, sample: Sample) -> Tensor | None:
        """Where edits swap it between images: the row from which each edited copy got it."""
        return None

    def glance(self, tokens: Tensor) -> Tensor:
        """The little that `pictures` needs of the first look, so that it can be cached for every image."""
        raise NotImplementedError

    def pictures(self, images: Tensor, glance: Tensor, side: int) -> Tensor:
        """What the model sees instead. `images` may be larger than those of the first look."""
        raise NotImplementedError

    def fit_features(self, features: Tensor, edited: Tensor) -> None:
        """From a frozen backbone's features of some images and of their edited copies, row by row."""

    def features(self, features: Tensor) -> Tensor:
        return features

    @classmethod
    def augment(cls, images: Tensor, rng: np.random.Generator, count: int, own: slice | list[int]) -> Tensor:
        """For a network that trains whole. `images`, uint8 or float, are the `own` rows of a batch of `count`."""
        return images
