"""An encoder under a head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Executor = Callable[[nn.Module, Tensor], Tensor]


def _run_directly(encoder: nn.Module, inputs: Tensor) -> Tensor:
    return encoder(inputs)


class Head(nn.Sequential):
    trains_in_bf16 = False

    def forward(self, features: Tensor) -> Tensor:
        if not (self.trains_in_bf16 and self.training):
            return super().forward(features)
        with torch.autocast(features.device.type, torch.bfloat16):
            return super().forward(features).to(features.dtype)


def make_head(features: int, width: int, outputs: int) -> Head:
    """With one hidden layer of that width. At 0 it is linear."""
    if not width:
        return Head(nn.Linear(features, outputs))
    return Head(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, outputs))


class Classifier(nn.Module):
    """`executor` runs the encoder, which is how precision and workers stay out of methods' code."""

    def __init__(
        self, encoder: nn.Module, feature_size: int, head: nn.Sequential, executor: Executor = _run_directly
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.feature_size = feature_size
        self.executor = executor

    def features(self, inputs: Tensor) -> Tensor:
        return self.executor(self.encoder, inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.features(inputs))
