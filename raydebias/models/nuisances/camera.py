"""The camera: blur, noise, exposure and colour cast."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.models.nuisances.base import Nuisance, Sample

# Blur is given for a picture of this side, and grows with the picture.
USUAL_SIDE = 168
MOST_BLUR = 1.5  # A Gaussian's standard deviation, in pixels.
MOST_NOISE = 0.05  # A standard deviation, where white is 1.
# Each of these is multiplied or divided by up to so much.
MOST_GAIN = 1.5
MOST_CAST = 1.25
MOST_GAMMA = 1.3
# What a head pays for leaning on the edits, against what it pays for its weights. See `invariant_map`.
STRENGTH = 100.0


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
        self.map = invariant_map(features, edited)

    def features(self, features: Tensor) -> Tensor:
        return features if self.map is None else features @ self.map

    @classmethod
    def augment(cls, images: Tensor, rng: np.random.Generator, count: int, own: slice | list[int]) -> Tensor:
        if not images.is_floating_point():
            images = images / 255
        return through_cameras(images, rng.integers(2**31, size=count)[own].tolist())


def through_cameras(images: Tensor, seeds: Sequence[int]) -> Tensor:
    """Float RGB images in [0, 1], each as a random camera shows it. An edit depends on its own seed alone."""
    edited = torch.empty_like(images)
    for row, (image, seed) in enumerate(zip(images, seeds, strict=True)):
        edited[row] = _through_camera(image, torch.Generator().manual_seed(seed))
    return edited


def invariant_map(features: Tensor, edited: Tensor, strength: float = STRENGTH) -> Tensor:
    """A matrix M such that `features @ M` changes little with an edit. `edited` pairs with `features`, row by row.

    A direction in which the edits move a picture as far as pictures differ in an average one is shrunk by
    √(1 + strength). With Δ the changes and σ² the features' mean variance, an L2 penalty on a linear head after M is
    ‖W‖² + strength / σ² · mean ‖WΔ‖² on the head before it (GRIT's penalty). M keeps the features' spread, so that the
    same learning rates serve. It takes more pairs than there are features to cover the changes.
    """
    rows = features.double()
    changes = edited.double() - rows
    centred = rows - rows.mean(dim=0)
    variance = centred.square().mean()
    if variance == 0:
        return torch.eye(features.shape[1], dtype=features.dtype, device=features.device)
    moves, directions = torch.linalg.eigh(changes.T @ changes / len(changes))
    shrunk = directions * (1 + strength * moves.clamp(min=0) / variance).rsqrt() @ directions.T
    scale = centred.norm(dim=1).mean() / (centred @ shrunk).norm(dim=1).mean()
    return (scale * shrunk).to(features.dtype)


def _through_camera(image: Tensor, generator: torch.Generator) -> Tensor:
    """Random numbers are drawn on the CPU, so that every device gives the same edit."""
    # Half the cameras do not blur and half add no noise, so that each is also seen without the other.
    blur, noise, gain, gamma = (2 * torch.rand(4, generator=generator) - 1).tolist()
    cast = 2 * torch.rand(3, 1, 1, generator=generator) - 1
    if blur > 0:
        image = _blurred(image, blur**0.5 * MOST_BLUR * image.shape[-1] / USUAL_SIDE)
    image = image.clamp(min=0) ** (MOST_GAMMA**gamma)
    image = image * MOST_GAIN**gain * (MOST_CAST**cast).to(image)
    if noise > 0:
        image = image + noise**0.5 * MOST_NOISE * torch.randn(image.shape, generator=generator).to(image)
    return image.clamp(0, 1)


def _blurred(image: Tensor, sigma: float) -> Tensor:
    radius = int(3 * sigma) + 1
    kernel = (-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2).softmax(dim=0).to(image)
    channels = F.pad(image[:, None], (radius,) * 4, mode="replicate")
    channels = F.conv2d(channels, kernel.view(1, 1, 1, -1))
    return F.conv2d(channels, kernel.view(1, 1, -1, 1))[:, 0]
