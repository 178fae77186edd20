"""An encoder under a head: which parts of it train, how its head starts, and the mean of its weights over steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

from raydebias.errors import RunError
from raydebias.maths import linear
from raydebias.models.backbones import blocks_of

Executor = Callable[[nn.Module, Tensor], Tensor]


def _run_directly(encoder: nn.Module, inputs: Tensor) -> Tensor:
    return encoder(inputs)


class Head(nn.Sequential):
    trains_in_bf16 = False
    start: Tensor | None  # A linear head whose logits are added, so that weight decay pulls towards it.

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self.register_buffer("start", None, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        if self.start is not None:
            return super().forward(features) + linear.apply(features[..., : len(self.start) - 1], self.start)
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


class WeightAverage:
    """Of weights and running statistics. The network itself is not copied, since it refers to its whole run."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._mean = AveragedModel(self._current(), multi_avg_fn=get_swa_multi_avg_fn())

    def add(self, earlier: int) -> None:
        """Add the present weights to a mean of `earlier` ones. The step tells that count, so no checkpoint does."""
        self._mean.n_averaged.fill_(earlier)
        self._mean.update_parameters(self._current())

    def tensors(self) -> dict[str, Tensor]:
        """The means, by their names in the network."""
        return dict(zip(self._floats(), self._mean.parameters(), strict=True))

    def _floats(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._network.state_dict().items() if tensor.is_floating_point()}

    def _current(self) -> nn.ParameterList:
        return nn.ParameterList([nn.Parameter(tensor, requires_grad=False) for tensor in self._floats().values()])
