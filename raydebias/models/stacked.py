"""Several trials' copies of a network of linear layers, as one network with a leading axis of trials."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.models.classifier import Classifier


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
