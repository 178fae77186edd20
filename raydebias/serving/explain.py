"""Heat maps: which parts of a picture speak for the class that a model gives it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.models.blocks import Block, blocks_of
from raydebias.models.saved import SavedModel

# A transformer's last blocks have moved the evidence into the class token already.
TRANSFORMER_DEPTH = 0.75
HEAT = torch.tensor([255.0, 40.0, 0.0]).view(3, 1, 1)


@torch.no_grad()
def explained(model: SavedModel, images: Tensor) -> Tensor:
    """uint8 pictures of what the model sees of float `images`, under their heat maps."""
    seen = model.seen(images)
    return overlaid(seen.cpu() * 255, heat_maps(model, seen))


@torch.enable_grad()
def heat_maps(model: SavedModel, images: Tensor) -> Tensor:
    """Of what the model sees, from 0 to 1, as (image, height, width): HiResCAM (Draelos and Carin, 2020)."""
    images = images.detach().clone().requires_grad_()
    block = _explained_block(model)
    seen = []

    def keep(module: Any, inputs: Any, output: Any) -> None:
        seen.append(output)

    hook = block.module.register_forward_hook(keep) if block else None
    try:
        logits = model.classify(images)
    finally:
        if hook:
            hook.remove()
    lead = (logits.max(dim=1).values - logits.mean(dim=1)).sum()
    heat = None
    if block and seen:
        heat = _block_heat(block, seen[0], lead)
    if heat is None:
        (gradient,) = torch.autograd.grad(lead, images)
        heat = (images * gradient).sum(dim=1, keepdim=True)
    heat = heat.detach().relu()
    if heat.shape[-1] > 8:
        heat = F.avg_pool2d(heat, 3, 1, 1)
    heat = F.interpolate(heat, images.shape[-2:], mode="bilinear")[:, 0]
    return heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-20)


def _explained_block(model: SavedModel) -> Block | None:
    blocks = blocks_of(model.encoder)
    if not blocks:
        return None
    depth = TRANSFORMER_DEPTH if blocks[0].prefix_tokens else 1
    return blocks[round(depth * (len(blocks) - 1))]


def _block_heat(block: Block, output: Any, lead: Tensor) -> Tensor | None:
    """None where the block's output is no square of places."""
    places = block.places(output)
    if places is None:
        return None
    side = math.isqrt(places.shape[1])
    if side**2 != places.shape[1]:
        return None
    gradient = block.places(torch.autograd.grad(lead, output)[0])
    assert gradient is not None
    return (places * gradient).sum(dim=2).view(-1, 1, side, side)


def overlaid(pixels: Tensor, heat: Tensor) -> Tensor:
    """`pixels` run to 255. They come back as uint8, dimmed where they do not count and red where they do."""
    heat = heat.cpu()[:, None]
    return torch.lerp(pixels * (0.45 + 0.55 * heat), HEAT, 0.55 * heat).round().to(torch.uint8)
