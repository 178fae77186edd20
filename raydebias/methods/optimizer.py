"""torch's AdamW or SGD, with what the loop and the checkpoint need of it.

These are its functions and not its classes, which import the compiler: two seconds in every process.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

ParameterGroup = dict[str, Any]  # `params`, the peak `lr`, and `weight_decay`.
_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
_SGD: dict[str, Any] = {"momentum": 0.9, "dampening": 0, "nesterov": False}


class Optimizer:
    """Opaque to methods: they name it in an Update, and the loop steps it."""

    def __init__(self, parameters: Iterable[Tensor], kind: str, groups: list[ParameterGroup]) -> None:
        """`groups` divide those of `parameters` that train. A checkpoint lists them in the order of `parameters`."""
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.batches = 0  # Whose gradients have added up since the last step.
        self.kind = kind
        self.groups = groups
        # The fused kernels need state that is laid out like its parameter, so a checkpoint is copied into this.
        self.state = {parameter: _first_state(parameter, kind) for parameter in self.parameters}

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for slot, parameter in enumerate(self.parameters):
            for name, tensor in self.state[parameter].items():
                found[f"{slot}.{name}"] = tensor
        return found

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def drop_subnormals(self) -> None:
        """A dead unit's momentum decays until rounding holds it just above zero, where Intel's CPUs are slow."""
        for tensor in self.tensors().values():
            tensor.masked_fill_(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, factor: float) -> None:
        """One step at `factor` times the peak learning rates."""
        self.batches = 0
        for group in self.groups:
            weights = [parameter for parameter in group["params"] if parameter.grad is not None]
            gradients = [parameter.grad for parameter in weights]
            states = [self.state[parameter] for parameter in weights]
            settings = {"lr": factor * group["lr"], "weight_decay": group["weight_decay"], "maximize": False}
            if self.kind == "sgd":
                momenta: list[Tensor | None] = [state["momentum_buffer"] for state in states]
                sgd(weights, gradients, momenta, fused=True, **settings, **_SGD)
            else:
                means = [state["exp_avg"] for state in states]
                squares = [state["exp_avg_sq"] for state in states]
                steps = [state["step"] for state in states]
                adamw(weights, gradients, means, squares, [], steps, fused=True, **settings, **_ADAMW)


def _first_state(parameter: Tensor, kind: str) -> dict[str, Tensor]:
    if kind == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return {
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
        "step": torch.zeros((), device=parameter.device),
    }
