"""Batches: rows of the training set, with their inputs and labels."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class DrawnBatch(Batch):
    """Of a stackable method. Any of its tensors may have a leading axis of trials."""

    drawn: dict[str, Tensor]  # This step's share of all that was drawn for the pass.


def as_float(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    if inputs.dtype != torch.uint8:
        return inputs.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)  # A CPU's direct cast to bf16 is not vectorised.
    return inputs.to(wide).mul_(1 / 255).to(dtype)
