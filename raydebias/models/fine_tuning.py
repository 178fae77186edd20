"""Which parts of a pretrained network train, and how its head starts."""

from typing import Any

import torch
from torch import Tensor, nn

from raydebias.errors import RunError
from raydebias.models.blocks import blocks_of


def freeze_early_blocks(encoder: nn.Module, trained: int) -> None:
    """Leave only the last `trained` of the blocks that timm lists, and what follows them."""
    if not (blocks := blocks_of(encoder)):
        raise RunError("train.trained_blocks: timm lists no blocks for this backbone.")
    if trained < len(blocks):
        modules = list(encoder.modules())
        last = modules.index(list(blocks[-trained - 1].module.modules())[-1])
        for module in modules[: last + 1]:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


def hold_batch_norm(encoder: nn.Module, everywhere: bool) -> None:
    """Frozen layers, or all, keep the running statistics that they came with."""
    for module in encoder.modules():
        if hasattr(module, "running_mean") and (everywhere or not any(p.requires_grad for p in module.parameters())):
            module.register_forward_pre_hook(_evaluating)


def _evaluating(module: nn.Module, inputs: Any) -> None:
    module.eval()


def undecayed(network: nn.Module) -> set[Tensor]:
    """Norms' weights, biases, and the tokens and position embeddings that timm names."""
    found: set[Tensor] = {parameter for parameter in network.parameters() if parameter.ndim <= 1}
    for module in network.modules():
        if callable(listing := getattr(module, "no_weight_decay", None)):
            names = listing()
            found |= {parameter for name, parameter in module.named_parameters() if name in names}
    return found


@torch.no_grad()
def start_as_linear(head: nn.Sequential, coefficients: Tensor) -> None:
    """Make a two-layer head give a linear one's logits z, as relu(z) − relu(−z). The last feature is 1."""
    first, _, last = head
    assert isinstance(first, nn.Linear) and isinstance(last, nn.Linear)
    (features, classes), both = coefficients[:-1].shape, torch.cat([coefficients, -coefficients], dim=1)
    first.weight[: 2 * classes] = nn.functional.pad(both[:-1].T, (0, first.in_features - features))
    first.bias[: 2 * classes] = both[-1]
    last.weight.zero_()[:, : 2 * classes] = torch.cat([torch.eye(classes), -torch.eye(classes)], dim=1)
    last.bias.zero_()
