"""The camera: blur, noise, exposure and colour cast."""

from typing import Self

import numpy as np
from torch import Tensor

from raydebias.models.camera import camera_map, through_cameras
from raydebias.models.nuisances.base import Nuisance, Sample


class Camera(Nuisance):
    pairs = 1000  # Fewer than there are features leave much of the camera in them.
    map: Tensor | None

    def __init__(self, fitted: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("map", fitted)

    @classmethod
    def load(cls, state: dict[str, Tensor]) -> Self:
        return cls(state.get("map"))

    def edited(self, sample: Sample) -> Tensor:
        return through_cameras(sample.images, range(sample.seed, sample.seed + len(sample.images)))

    def fit_features(self, features: Tensor, edited: Tensor) -> None:
        self.map = camera_map(features, edited)

    def features(self, features: Tensor) -> Tensor:
        return features if self.map is None else features @ self.map

    @classmethod
    def augment(cls, images: Tensor, rng: np.random.Generator, count: int, own: slice | list[int]) -> Tensor:
        if not images.is_floating_point():
            images = images / 255
        return through_cameras(images, rng.integers(2**31, size=count)[own].tolist())
