"""A frozen backbone's features, computed once on each machine."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch
from torch import nn

from raydebias.data.batches import as_float
from raydebias.data.dataset import Dataset, Split, allocate, map_array
from raydebias.methods.run import EVALUATION_VALUES
from raydebias.models.backbones import make_encoder
from raydebias.spec.sections import ModelSpec
from raydebias.store import cache
from raydebias.training.hardware import has_fast_bf16


@functools.lru_cache(maxsize=1)
def frozen_encoder(backbone: str, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    with torch.random.fork_rng(devices=[]):  # Whether this is cached must not move a run's random numbers.
        encoder, size = make_encoder(backbone, shape, pretrained=True)
    return encoder.eval().requires_grad_(False), size


def model_inputs(dataset: Dataset, name: str, split: Split, model: ModelSpec, device: torch.device) -> Split:
    """The split as the trained part of the model takes it: images, or features."""
    if not model.frozen:
        return split
    bf16 = has_fast_bf16(device)

    def build(folder: Path) -> None:
        encoder, size = frozen_encoder(model.backbone, tuple(split.inputs.shape[1:]))
        encoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        features = allocate(folder / "features.npy", (len(split), size), np.float32)
        step = max(EVALUATION_VALUES // split.inputs[0].numel(), 8) * (1 if device.type == "cpu" else 16)
        with torch.autocast(device.type, torch.bfloat16, bf16):
            for start in range(0, len(split), step):
                images = as_float(split.inputs[start : start + step].to(device), torch.float32)
                features[start : start + step] = encoder(images).float().cpu().numpy()

    key = cache.digest(dataset.fingerprint, name, model.backbone, device.type, bf16)
    return dataclasses.replace(split, inputs=map_array(cache.entry("features", key, build) / "features.npy"))
