"""Batches: an index into resident data, and one transform of all its rows on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    rows: Tensor  # Positions in the training set.
    inputs: Tensor  # Float images in [0, 1], or a frozen backbone's features.
    labels: Tensor


@dataclass(frozen=True)
class BiasBatch(Batch):
    """What a method gets only if it declares that it reads bias labels."""

    bias: Tensor


def as_float(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    return inputs.to(dtype).mul_(1 / 255) if inputs.dtype == torch.uint8 else inputs.to(dtype)


def resident(inputs: Tensor, device: torch.device) -> Tensor:
    """`inputs` on the device where they leave room for other trials, and mapped from disk otherwise."""
    if device.type == "cuda" and inputs.nbytes > torch.cuda.mem_get_info(device)[0] // 8:
        return inputs
    return inputs.to(device)


def augment(images: Tensor, flip: bool, crop: int, rng: np.random.Generator) -> Tensor:
    """Mirror half the images and shift each by up to `crop` pixels, repeating the border."""
    count, channels, height, width = images.shape
    shifts = rng.integers(-crop, crop + 1, (2, count, 1))
    rows = (np.arange(height) + shifts[0]).clip(0, height - 1)
    columns = (np.arange(width) + shifts[1]).clip(0, width - 1)
    if flip:
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    down, across = (torch.from_numpy(index).to(images.device, non_blocking=True) for index in (rows * width, columns))
    pixels = (down[:, :, None] + across[:, None, :]).view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, pixels).view(images.shape)
