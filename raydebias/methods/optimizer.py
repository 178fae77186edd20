"""AdamW and SGD, through torch.optim's fused functions.

Its classes would import torch's compiler, which takes seconds in each worker.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

Rates = tuple[float, float]  # The peak learning rate, and the weight decay.


class Optimizer:
    """Opaque to methods: they name it in an Update, and the loop steps it."""

    def __init__(self, parameters: Iterable[Tensor], kind: str, rates: Callable[[Tensor], Rates]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.kind = kind
        self.groups: dict[Rates, list[int]] = {}
        for slot, parameter in enumerate(self.parameters):
            self.groups.setdefault(rates(parameter), []).append(slot)
        self.batches = 0  # Whose gradients have added up since the last step.
        # The kernels need state that is laid out like its parameter, so a checkpoint is copied into these.
        names = ["momentum_buffer"] if kind == "sgd" else ["exp_avg", "exp_avg_sq"]
        self.state = {name: [torch.zeros_like(parameter) for parameter in self.parameters] for name in names}
        if kind != "sgd":
            self.state["step"] = [torch.zeros((), device=parameter.device) for parameter in self.parameters]

    def tensors(self) -> dict[str, Tensor]:
        return {f"{slot}.{name}": tensor for name, each in self.state.items() for slot, tensor in enumerate(each)}

    def drop_subnormals(self) -> None:
        """A dead unit's momentum decays until rounding holds it just above zero, where Intel's CPUs are slow."""
        for tensor in self.tensors().values():
            tensor.masked_fill_(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0)

    @torch.no_grad()
    def step(self, factor: float) -> None:
        """One step at `factor` times the peak learning rates. A parameter with no gradient is left alone."""
        self.batches = 0
        for (lr, decay), slots in self.groups.items():
            found = {slot: gradient for slot in slots if (gradient := self.parameters[slot].grad) is not None}
            parameters, *state = ([each[slot] for slot in found] for each in (self.parameters, *self.state.values()))
            shared: dict[str, Any] = {"lr": lr * factor, "weight_decay": decay, "maximize": False, "fused": True}
            if self.kind == "sgd":
                sgd(parameters, [*found.values()], [*state[0]], momentum=0.9, dampening=0, nesterov=False, **shared)
            else:
                shared |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
                adamw(parameters, [*found.values()], state[0], state[1], [], state[2], **shared)
