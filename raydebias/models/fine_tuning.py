"""Which parts of a pretrained network train, and how its head starts."""

from typing import Any

import torch
from torch import Tensor, nn

from raydebias.errors import RunError
from raydebias.models.blocks import blocks_of


def freeze_early_blocks(encoder: nn.Module, trained: int) -> None:
    """Leave only the last `trained` of the blocks that timm lists, and what follows them."""
    blocks = blocks_of(encoder)
    if not blocks:
        raise RunError("train.trained_blocks: timm lists no blocks for this backbone.")
    if trained >= len(blocks):
        return
    last_frozen_block = blocks[-trained - 1].module
    last_frozen_module = list(last_frozen_block.modules())[-1]
    for module in encoder.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        if module is last_frozen_module:
            break


def hold_batch_norm(encoder: nn.Module, everywhere: bool) -> None:
    """Frozen layers, or all, keep the running statistics that they came with."""
    for module in encoder.modules():
        if not hasattr(module, "running_mean"):
            continue
        trains = any(parameter.requires_grad for parameter in module.parameters())
        if everywhere or not trains:
            module.register_forward_pre_hook(_evaluating)


def _evaluating(module: nn.Module, inputs: Any) -> None:
    module.eval()


def decay_groups(network: nn.Module, weight_decay: float, decay_norms: bool) -> list[dict[str, Any]]:
    """The parameters that train, by weight decay. Norms, biases, tokens and position embeddings may be spared."""
    if decay_norms:
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        return [{"params": trained, "weight_decay": weight_decay}]
    from timm.optim import param_groups_weight_decay

    spared = []
    for prefix, module in network.named_modules():
        listing = getattr(module, "no_weight_decay", None)
        if callable(listing):
            spared += [f"{prefix}.{name}" for name in listing()]
    return param_groups_weight_decay(network, weight_decay, no_weight_decay_list=spared)


@torch.no_grad()
def start_as_linear(head: nn.Sequential, coefficients: Tensor) -> None:
    """Make a two-layer head give a linear one's logits z, as relu(z) − relu(−z). The last feature is 1."""
    first, _, last = head
    assert isinstance(first, nn.Linear) and isinstance(last, nn.Linear)
    features, classes = coefficients[:-1].shape
    both = torch.cat([coefficients, -coefficients], dim=1)
    first.weight[: 2 * classes] = nn.functional.pad(both[:-1].T, (0, first.in_features - features))
    first.bias[: 2 * classes] = both[-1]
    last.weight.zero_()
    last.weight[:, : 2 * classes] = torch.cat([torch.eye(classes), -torch.eye(classes)], dim=1)
    last.bias.zero_()
