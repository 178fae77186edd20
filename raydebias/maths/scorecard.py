"""Accuracy by class and bias value. The objective, the table, the verdict and `evaluate` all count here."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

ENOUGH_KNOWN = 100


class Group(NamedTuple):
    label: int
    bias: int  # -1 where it is unknown. Those images of a class are a group too.
    images: int
    correct: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


@dataclass(frozen=True)
class Scorecard:
    groups: list[Group]

    @classmethod
    def stored(cls, rows: Iterable[Sequence[int]] | None) -> "Scorecard":
        return cls([Group(*row) for row in rows or ()])

    def __bool__(self) -> bool:
        return bool(self.groups)

    @property
    def images(self) -> int:
        return sum(group.images for group in self.groups)

    @property
    def correct(self) -> int:
        return sum(group.correct for group in self.groups)

    @property
    def accuracy(self) -> float:
        return self.correct / self.images

    @property
    def worst(self) -> Group:
        return min(self.groups, key=lambda group: group.accuracy)

    @property
    def group_mean(self) -> float:
        return fmean(group.accuracy for group in self.groups)

    @property
    def by_class(self) -> "Scorecard":
        classes = []
        for label, groups in itertools.groupby(self.groups, lambda group: group.label):
            own = Scorecard(list(groups))
            classes.append(Group(label, -1, own.images, own.correct))
        return Scorecard(classes)

    @property
    def with_bias(self) -> "Scorecard":
        return self.where(lambda group: group.bias >= 0)

    @property
    def knows_bias(self) -> bool:
        """With fewer known bias values, and those in the minority, the proxy's errors are the better measure."""
        known = self.with_bias.images
        return known > 0 and known >= min(self.images / 2, ENOUGH_KNOWN)

    def where(self, is_kept: Callable[[Group], bool]) -> "Scorecard":
        return Scorecard(list(filter(is_kept, self.groups)))


def score(correct: ArrayLike, labels: ArrayLike, bias: ArrayLike = -1) -> Scorecard:
    """The groups that occur, in order. Tensors must be on the CPU."""
    shifted = np.asarray(bias) + 1
    width = int(shifted.max(initial=0)) + 1
    numbers, places, sizes = np.unique(np.asarray(labels) * width + shifted, return_inverse=True, return_counts=True)
    right = np.bincount(places[np.asarray(correct)], minlength=len(numbers))
    return Scorecard.stored(np.stack([numbers // width, numbers % width - 1, sizes, right], axis=1).tolist())
