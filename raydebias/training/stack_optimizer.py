"""torch's AdamW for stacked weights, with a learning rate and a weight decay for each trial."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raydebias.methods.optimizer import Optimizer

# With this many numbers in a trial's layer, its step costs more than the call that a group of its own adds.
LARGE = 2**14


class StackOptimizer(Optimizer):
    """AdamW takes one rate for a group. So each trial's large layers are a group, made of views into the stack.

    Small layers share one group, whose parameters are stand-ins: they take a step at the rate 1, which is then scaled.
    """

    def __init__(self, parameters: Sequence[Tensor], rates: Sequence[float], decays: Sequence[float]) -> None:
        self.parameters = list(parameters)
        self.batches = 0
        first = self.parameters[0]
        self._rates = first.new_tensor(rates)
        self._decays = first.new_tensor(decays)
        self._taken = torch.zeros(len(rates), device=first.device)  # Steps so far. A checkpoint holds one for each.
        self._moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in self.parameters]
        self._large = [slot for slot, each in enumerate(self.parameters) if each[0].numel() >= LARGE]
        self._views = [[self.parameters[slot].detach()[trial] for slot in self._large] for trial in range(len(rates))]
        self._stand_ins = {
            slot: torch.zeros_like(each) for slot, each in enumerate(self.parameters) if slot not in self._large
        }
        self.kind = "adamw"
        self.state = {}
        self.groups = [{"params": list(self._stand_ins.values()), "lr": 1.0, "weight_decay": 0.0}]
        if self._large:
            for views, rate, decay in zip(self._views, rates, decays, strict=True):
                self.groups.append({"params": views, "lr": rate, "weight_decay": decay})
        self._counters = torch.zeros(len(self._stand_ins) + len(rates) * len(self._large), device=first.device)
        counters = iter(self._counters)
        for slot, stand_in in self._stand_ins.items():
            self._set_state(stand_in, *self._moments[slot], next(counters))
        for trial, views in enumerate(self._views):
            for slot, view in zip(self._large, views, strict=True):
                mean, square = self._moments[slot]
                self._set_state(view, mean[trial], square[trial], next(counters))

    def _set_state(self, parameter: Tensor, mean: Tensor, square: Tensor, counter: Tensor) -> None:
        self.state[parameter] = {"exp_avg": mean, "exp_avg_sq": square, "step": counter}

    def tensors(self) -> dict[str, Tensor]:
        """Each has a leading axis of trials."""
        found = {"step": self._taken}
        for slot, (mean, square) in enumerate(self._moments):
            found |= {f"{slot}.exp_avg": mean, f"{slot}.exp_avg_sq": square}
        return found

    @torch.no_grad()
    def step(self, factor: float) -> None:
        for slot, stand_in in self._stand_ins.items():
            stand_in.zero_()
            stand_in.grad = self.parameters[slot].grad
        for at, slot in enumerate(self._large):
            gradient = self.parameters[slot].grad
            assert gradient is not None
            for views, own in zip(self._views, gradient, strict=True):
                views[at].grad = own
        self._counters.copy_(self._taken[0])
        self._taken += 1
        super().step(factor)
        kept = 1 - factor * self._rates * self._decays
        for slot, stand_in in self._stand_ins.items():
            shape = (-1,) + (1,) * (stand_in.ndim - 1)
            self.parameters[slot].mul_(kept.view(shape)).addcmul_(stand_in, self._rates.view(shape))
