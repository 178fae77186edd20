"""Distributions of the mixing weight λ."""

from typing import Literal

import numpy as np
from pydantic import Field

from raydebias.config.sections import Settings


class Uniform(Settings):
    kind: Literal["uniform"] = "uniform"
    upper: float = Field(1.0, gt=0, le=1, description="λ is uniform from 0 to this")

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.uniform(0, self.upper, count)

    @property
    def mean(self) -> float:
        return self.upper / 2


class Beta(Settings):
    kind: Literal["beta"] = "beta"
    alpha: float = Field(1.0, gt=0, description="Larger moves λ towards 1")
    beta: float = Field(1.0, gt=0, description="Larger moves λ towards 0")

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.beta(self.alpha, self.beta, count)

    @property
    def mean(self) -> float:
        return self.alpha / (self.alpha + self.beta)


Mixing = Uniform | Beta
