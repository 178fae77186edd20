"""Trials that train as one computation: a network with a leading axis of trials, and its optimiser."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.images.dataset import Split
from raydebias.methods.optimizer import Optimizer
from raydebias.methods.stackable import Stackable
from raydebias.models.classifier import Classifier, WeightAverage

# With this many numbers in a trial's layer, its step costs more than the call that a group of its own adds.
LARGE = 2**14


class _Product(torch.autograd.Function):
    """`torch.bmm`, with each gradient laid out like its operand. Its own are not, and transposing them is slow."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        of_left = _product_like(left, gradient, right.mT) if ctx.needs_input_grad[0] else None
        of_right = _product_like(right, left.mT, gradient) if ctx.needs_input_grad[1] else None
        return of_left, of_right


def _product_like(like: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if like.stride(-1) == 1:
        return _Product.apply(left, right)
    return _Product.apply(right.mT, left.mT).mT


class StackedLinear(nn.Module):
    """Takes (trial, row, feature), or (row, feature) that all trials share. Rows lie last in the output's memory."""

    def __init__(self, layer: nn.Linear, trials: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().repeat(trials, 1, 1))
        self.bias = nn.Parameter(layer.bias.detach().repeat(trials, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 3:
            dtype = torch.bfloat16 if torch.is_autocast_enabled(inputs.device.type) else inputs.dtype
            outputs = _Product.apply(self.weight.to(dtype), inputs.mT.to(dtype))
            return outputs.add_(self.bias[..., None].to(dtype)).mT
        # One large product reads the rows once, where a product for each trial would read them again.
        outputs = torch.addmm(self.bias.view(-1, 1), self.weight.flatten(0, 1), inputs.T)
        return outputs.unflatten(0, self.bias.shape).mT


def stacked(model: Classifier, trials: int) -> Classifier:
    """Each trial starts from the model's weights. The parameters keep their names."""
    head = _stacked_layers(model.head, trials)
    encoder = _stacked_layers(model.encoder, trials) if isinstance(model.encoder, nn.Sequential) else model.encoder
    return Classifier(encoder, model.feature_size, head, model.executor)


def _stacked_layers(layers: nn.Sequential, trials: int) -> nn.Sequential:
    made = copy.deepcopy(layers)
    for at, layer in enumerate(layers):
        if isinstance(layer, nn.Linear):
            made[at] = StackedLinear(layer, trials)
        elif isinstance(layer, nn.Flatten):
            made[at] = nn.Flatten(-3)
    return made


def one_of(stack: Classifier, trial: int, like: Classifier) -> Classifier:
    """A trial's own network. `like` is what the stack was made from."""
    model = Classifier(copy.deepcopy(like.encoder), like.feature_size, copy.deepcopy(like.head), like.executor)
    model.load_state_dict({name: tensor[trial] for name, tensor in stack.state_dict().items()})
    return model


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


class Stack:
    """`method` is built like any of the trials, and then trains them all. They only draw its batches."""

    def __init__(self, method: Stackable, trials: Sequence[Stackable]) -> None:
        self.method = method
        self._plain = method.model
        self._build(trials)

    def _build(self, trials: Sequence[Stackable]) -> None:
        method = self.method
        method.trials = tuple(trials)
        method.model = stacked(self._plain, len(trials))
        rates = [trial.run.train.lr for trial in trials]
        decays = [trial.run.train.weight_decay for trial in trials]
        method.optimizer = StackOptimizer(list(method.model.parameters()), rates, decays)
        method.run.optimizers = [method.optimizer]
        if method.run.average is not None:
            method.run.average = WeightAverage(method.model)

    @torch.no_grad()
    def keep(self, positions: list[int]) -> None:
        """Go on with these trials alone."""
        before = self._state()
        self._build([self.method.trials[at] for at in positions])
        for new, old in zip(self._state(), before, strict=True):
            new.copy_(old[positions])

    def _state(self) -> list[Tensor]:
        method = self.method
        means = method.run.average.tensors() if method.run.average else {}
        return [*method.model.parameters(), *method.optimizer.tensors().values(), *means.values()]

    def predict(self, images: Split) -> Tensor:
        """As (trial, image, class)."""
        return self.method.run.predict(self.method.model, images, rows_axis=1)

    def model_of(self, position: int) -> Classifier:
        return one_of(self.method.model, position, self._plain)
