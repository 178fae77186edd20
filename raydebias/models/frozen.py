"""A frozen pretrained backbone: its features, and summaries of what its earlier layers see."""

import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.errors import RunError
from raydebias.models.backbones import Block, blocks_of, make_encoder
from raydebias.models.subject import NoSubjectError, features_and_tokens

# Raise this whenever `facts` would be other ones.
FACTS_VERSION = 2
# How far through the network each view is taken: blocks 0, 2, 5 and 8 of 12. The first see colour and texture.
DEPTHS = (0, 0.2, 0.45, 0.7)


def magnitude(encoder: nn.Module) -> float:
    """Tells one set of weights from another, without heeding the last bits as a digest does."""
    return sum(float(tensor.double().abs().sum()) for tensor in encoder.state_dict().values())


def _viewed(blocks: list[Block]) -> list[Block]:
    if not blocks:
        return []
    positions = {round(depth * (len(blocks) - 1)) for depth in DEPTHS}
    return [blocks[position] for position in sorted(positions)]


@dataclass
class FrozenBackbone:
    """Loaded on first use."""

    name: str
    shape: tuple[int, ...]
    input_size: int | None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}  # Each node loads its own.

    @functools.cached_property
    def encoder(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # Loading must not move a run's random numbers.
            encoder, _ = make_encoder(self.name, self.shape, True, self.input_size)
        return encoder.eval().requires_grad_(False)

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The widths of its outputs, and a digest of its weights, since a name on the hub may come to mean others."""
        hashed = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            hashed.update(tensor.contiguous().numpy().tobytes())
        image = torch.zeros(1, *self.shape)
        no_subject = None
        try:
            self.encode(image, with_tokens=True)
        except NoSubjectError as error:
            no_subject = str(error)
        with self._viewing() as views, torch.no_grad():
            features = self.encoder(image)
        return {
            "weights": {"digest": hashed.hexdigest()[:20], "magnitude": magnitude(self.encoder)},
            "features": features.shape[1],
            "views": {name: view.shape[1] for name, view in views.items()},
            "no_subject": no_subject,  # Why it cannot find one.
        }

    def on(self, device: torch.device, dtype: torch.dtype) -> "FrozenBackbone":
        """A copy, once it is known that this machine has the weights that `facts` are of."""
        if not math.isclose(magnitude(self.encoder), self.facts["weights"]["magnitude"], rel_tol=1e-6):
            raise RunError(f"A node has other weights for {self.name}. Clear Hugging Face's cache on all nodes.")
        moved = FrozenBackbone(self.name, self.shape, self.input_size)
        moved.encoder = copy.deepcopy(self.encoder)
        moved.encoder.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return moved

    @torch.no_grad()
    def encode(self, images: Tensor, with_tokens: bool = False) -> dict[str, Tensor]:
        """The `features`, the `views` side by side, and if asked the `tokens`."""
        outputs = {}
        with self._viewing() as views:
            if with_tokens:
                features, outputs["tokens"] = features_and_tokens(self.encoder, images)
            else:
                features = self.encoder(images)
        features = features.float()
        return outputs | {"features": features, "views": torch.cat([features[:, :0], *views.values()], dim=1)}

    @contextlib.contextmanager
    def _viewing(self) -> Iterator[dict[str, Tensor]]:
        """For some early blocks, the mean and spread of their channels over the picture."""
        views: dict[str, Tensor] = {}

        def summarise(block: Block, module: nn.Module, inputs: Any, output: Any) -> None:
            places = block.places(output)
            if places is None:
                return
            places = places.float()
            mean = places.mean(dim=1, keepdim=True)
            spread = (places - mean).square_().mean(dim=1).sqrt()
            views[block.name] = torch.cat([mean[:, 0], spread], dim=1)

        with contextlib.ExitStack() as hooks:
            for block in _viewed(blocks_of(self.encoder)):
                hooks.enter_context(block.module.register_forward_hook(functools.partial(summarise, block)))
            yield views
