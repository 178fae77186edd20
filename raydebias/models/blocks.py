"""The blocks of a timm network, and their outputs as features of places in the picture."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Block(NamedTuple):
    name: str
    module: nn.Module
    channels: int
    prefix_tokens: int  # Class and register tokens, which belong to no place.

    def places(self, output: Any) -> Tensor | None:
        """The block's output, or its gradient, as (image, place, channel). None where it has no such form."""
        if not isinstance(output, Tensor) or output.ndim < 3:
            return None
        if output.ndim == 3 and output.shape[-1] == self.channels:
            return output[:, self.prefix_tokens :]
        if output.shape[1] == self.channels:
            return output.movedim(1, -1).flatten(1, -2)
        if output.shape[-1] == self.channels:
            return output.flatten(1, -2)
        return None


def blocks_of(encoder: nn.Module) -> list[Block]:
    """From first to last. The MLP and the small convolutional network list none."""
    network = next((module for module in encoder.modules() if hasattr(module, "feature_info")), None)
    if network is None:
        return []
    listed: Any = getattr(network.feature_info, "info", network.feature_info)
    modules = dict(network.named_modules())
    prefix_tokens = getattr(network, "num_prefix_tokens", 0)
    blocks = []
    for block in listed:
        name = block["module"]
        if name in modules:
            blocks.append(Block(name, modules[name], block["num_chs"], prefix_tokens))
    return blocks
