"""torch's AdamW or SGD, with what the loop and the checkpoint need of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

ParameterGroup = dict[str, Any]  # As torch.optim takes it: `params`, `lr` and `weight_decay`.


class Optimizer:
    """Opaque to methods: they name it in an Update, and the loop steps it."""

    def __init__(self, parameters: Iterable[Tensor], kind: str, groups: list[ParameterGroup]) -> None:
        """`groups` divide those of `parameters` that train. A checkpoint lists them in the order of `parameters`."""
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.batches = 0  # Whose gradients have added up since the last step.
        groups = groups or [{"params": []}]  # torch refuses no groups, which is what a frozen encoder has.
        self.inner: torch.optim.Optimizer
        if kind == "sgd":
            self.inner = torch.optim.SGD(groups, momentum=0.9, fused=True)
        else:
            self.inner = torch.optim.AdamW(groups, fused=True)
        self._peak_rates = [group["lr"] for group in self.inner.param_groups]
        # The fused kernels need state that is laid out like its parameter, so a checkpoint is copied into this.
        for parameter in self.parameters:
            self.inner.state[parameter] = _first_state(parameter, kind)

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for slot, parameter in enumerate(self.parameters):
            for name, tensor in self.inner.state[parameter].items():
                found[f"{slot}.{name}"] = tensor
        return found

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def drop_subnormals(self) -> None:
        """A dead unit's momentum decays until rounding holds it just above zero, where Intel's CPUs are slow."""
        for tensor in self.tensors().values():
            tensor.masked_fill_(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0)

    def zero_grad(self) -> None:
        self.inner.zero_grad()

    def step(self, factor: float) -> None:
        """One step at `factor` times the peak learning rates."""
        self.batches = 0
        for group, peak in zip(self.inner.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        self.inner.step()


def _first_state(parameter: Tensor, kind: str) -> dict[str, Tensor]:
    if kind == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return {
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
        "step": torch.zeros((), device=parameter.device),
    }
