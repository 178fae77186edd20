"""The inner step of meta-learning."""

import torch
from torch import Tensor, nn


def after_inner_step(head: nn.Module, inner_loss: Tensor, step_size: float, features: Tensor) -> Tensor:
    """The head's logits at θ* = θ − η·∇inner_loss, differentiable through that gradient."""
    parameters = dict(head.named_parameters())
    gradients = torch.autograd.grad(inner_loss, list(parameters.values()), create_graph=True)
    stepped = {
        name: parameter.add(gradient, alpha=-step_size)
        for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True)
    }
    return torch.func.functional_call(head, stepped, (features,))
