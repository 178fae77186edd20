"""A frozen pretrained backbone: its features, and summaries of what its earlier layers see."""

import functools
import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.models.backbones import make_encoder

# How far through the network each view is taken: blocks 0, 2, 5 and 8 of 12. The first see colour and texture.
DEPTHS = (0, 0.2, 0.45, 0.7)


def magnitude(encoder: nn.Module) -> float:
    """Tells one set of weights from another, without heeding the last bits as a digest does."""
    return sum(float(tensor.double().abs().sum()) for tensor in encoder.state_dict().values())


class FrozenBackbone:
    def __init__(self, name: str, shape: tuple[int, ...], input_size: int | None) -> None:
        with torch.random.fork_rng(devices=[]):  # Loading must not move a run's random numbers.
            encoder, self.feature_size = make_encoder(name, shape, True, input_size)
        self.encoder = encoder.eval().requires_grad_(False)
        self.input_shape = (shape[0], input_size, input_size) if input_size else shape
        self._network: Any = list(encoder.children())[-1]
        stages = getattr(self._network, "feature_info", [])
        modules = dict(self._network.named_modules())
        stages = [stage for stage in getattr(stages, "info", stages) if stage["module"] in modules]
        chosen = sorted({round(depth * (len(stages) - 1)) for depth in DEPTHS}) if stages else []
        self._layers = {stages[at]["module"]: (modules[stages[at]["module"]], stages[at]["num_chs"]) for at in chosen}

    @functools.cached_property
    def digest(self) -> str:
        """Of the weights, since a name on the hub may come to mean others."""
        hashed = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            hashed.update(tensor.cpu().contiguous().numpy().tobytes())
        return hashed.hexdigest()[:20]

    @functools.cached_property
    def card(self) -> dict[str, Any]:
        """What a saved model needs to find these weights again."""
        return {"digest": self.digest, "magnitude": magnitude(self.encoder)}

    @torch.no_grad()
    def encode(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The features, and for each view the mean and spread of its layer's channels over the picture."""
        views: dict[str, Tensor] = {}

        def summarise(name: str, channels: int, layer: nn.Module, inputs: Any, output: Any) -> None:
            if not isinstance(output, Tensor) or output.ndim < 3 or channels not in (output.shape[1], output.shape[-1]):
                return
            if output.ndim == 3 and output.shape[-1] == channels:
                places = output[:, getattr(self._network, "num_prefix_tokens", 0) :]
            else:
                places = (output.movedim(1, -1) if output.shape[1] == channels else output).flatten(1, -2)
            places = places.float()
            mean = places.mean(dim=1, keepdim=True)
            views[name] = torch.cat([mean[:, 0], (places - mean).square_().mean(dim=1).sqrt()], dim=1)

        hooks = [
            layer.register_forward_hook(functools.partial(summarise, name, channels))
            for name, (layer, channels) in self._layers.items()
        ]
        try:
            return self.encoder(images).float(), views
        finally:
            for hook in hooks:
                hook.remove()
