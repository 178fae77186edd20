"""AdamW and SGD as one call of torch's fused kernel.

torch.optim's wrappers take a tenth of a small network's step, and seconds to import in each worker.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


class Optimizer:
    """Opaque to methods: they name it in an Update, and the loop steps it."""

    def __init__(self, parameters: Iterable[Tensor], kind: str, lr: float, weight_decay: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.kind = kind
        self.lr = lr
        self.weight_decay = weight_decay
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
        """One step at `factor` times the peak learning rate. A parameter with no gradient is left alone."""
        gradients = {slot: p.grad for slot, p in enumerate(self.parameters) if p.grad is not None}
        if not gradients:
            return
        parameters, *state = ([each[slot] for slot in gradients] for each in (self.parameters, *self.state.values()))
        shared = {"lr": self.lr * factor, "weight_decay": self.weight_decay, "maximize": False}
        if self.kind == "sgd":
            sgd = {"momentum": 0.9, "dampening": 0, "nesterov": False, "is_first_step": False}
            torch.ops.aten._fused_sgd_(parameters, [*gradients.values()], *state, **shared, **sgd)
            return
        means, squares, steps = state
        torch._foreach_add_(steps, 1)
        adam = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        torch.ops.aten._fused_adamw_(parameters, [*gradients.values()], means, squares, [], steps, **shared, **adam)
