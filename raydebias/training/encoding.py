"""Takes chunks of pictures through a frozen backbone, in whichever process they are sent to."""

import copy
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from raydebias.data.batches import as_float
from raydebias.data.chunks import Chunk
from raydebias.errors import RunError
from raydebias.models.frozen import FrozenBackbone, magnitude
from raydebias.models.nuisances.registry import Ignored
from raydebias.pool import Hardware
from raydebias.training.hardware import choose_device, precision_on

# Input values in one batch: on a CPU, few enough that a layer's activations stay in its cache.
BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}


@dataclass(frozen=True)
class Task:
    chunk: Chunk
    precision: str
    glances: dict[str, np.ndarray] | None = None  # Cached ones, which spare the first look.


@dataclass(frozen=True)
class Encoded:
    keys: list[bytes]
    precision: str
    outputs: dict[str, np.ndarray]


@dataclass
class Encoder:
    """Each process that it is sent to loads the backbone once.

    Its outputs are `features`, `views`, a glance under each `watched` nuisance's name, and those named in `extras`:
    the `tokens`, or the `pictures` that the model sees.
    """

    backbone: FrozenBackbone
    ignored: Ignored = field(default_factory=Ignored)
    watched: Ignored = field(default_factory=Ignored)
    extras: tuple[str, ...] = ()
    device: torch.device | None = None

    @torch.no_grad()
    def __call__(self, task: Task, hardware: Hardware) -> Encoded:
        dtype = torch.float64 if task.precision == "fp64" else torch.float32
        device = self.device or self._load(hardware, dtype)
        in_bf16 = precision_on(task.precision, device) == "bf16"
        pixels = torch.from_numpy(np.require(task.chunk.pixels(hardware.threads), requirements="W"))
        side = self.backbone.input_size or self.backbone.shape[-1]
        step = max(BATCH_VALUES[device.type] // 3 // side**2, 2)
        batches = []
        for start in range(0, len(pixels), step):
            rows = slice(start, start + step)
            glances = {name: torch.from_numpy(each[rows]).to(device) for name, each in (task.glances or {}).items()}
            with torch.autocast(device.type, torch.bfloat16, in_bf16):
                batches.append(self._encode(as_float(pixels[rows].to(device), dtype), glances))
        outputs = {name: torch.cat([batch[name] for batch in batches]).cpu().numpy() for name in batches[0]}
        if not np.isfinite(outputs["features"]).all():
            raise RunError("The backbone's features are not finite. Try --set train.precision=fp32.")
        return Encoded(task.chunk.keys, task.precision, outputs)

    def _encode(self, images: Tensor, glances: dict[str, Tensor]) -> dict[str, Tensor]:
        side = self.backbone.shape[-1]
        if self.ignored.changes_pictures:
            glances = glances or self.ignored.first_look(self.backbone.encoder, images, side)
            images = self.ignored.pictures(images, glances, side)
        needs_tokens = self.watched.changes_pictures or "tokens" in self.extras
        features, views, tokens = self.backbone.encode(images, needs_tokens)
        outputs = {"features": features, "views": torch.cat([features[:, :0], *views.values()], dim=1)}
        if tokens is not None:
            outputs |= {name: glance.float() for name, glance in self.watched.glances(tokens).items()}
            if "tokens" in self.extras:
                outputs["tokens"] = tokens.float()
        if "pictures" in self.extras:
            outputs["pictures"] = as_bytes(images)
        return outputs

    def _load(self, hardware: Hardware, dtype: torch.dtype) -> torch.device:
        if hardware.threads:
            torch.set_num_threads(hardware.threads)
        given = self.backbone
        if not math.isclose(magnitude(given.encoder), given.facts["weights"]["magnitude"], rel_tol=1e-6):
            raise RunError(f"A node has other weights for {given.name}. Clear Hugging Face's cache on all nodes.")
        device = choose_device(hardware.device)
        # Copies, since in the driver these are the caller's own.
        self.backbone = FrozenBackbone(given.name, given.shape, given.input_size)
        self.backbone.encoder = copy.deepcopy(given.encoder)
        self.backbone.encoder.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ignored = copy.deepcopy(self.ignored).to(device, dtype)
        self.watched = copy.deepcopy(self.watched).to(device, dtype)
        self.device = device
        return device


def as_bytes(images: Tensor) -> Tensor:
    return (images * 255).round().clamp(0, 255).to(torch.uint8)
