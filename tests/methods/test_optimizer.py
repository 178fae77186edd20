import copy

import pytest
import torch

from raydebias.methods.optimizer import Optimizer
from tests.helpers import build


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_it_steps_as_torchs_own_does(kind, dtype):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(72, 5))
    theirs = copy.deepcopy(ours.to(dtype, memory_format=torch.channels_last))
    group = {"params": list(ours.parameters()), "lr": 0.02, "weight_decay": 0.3}
    optimizer = Optimizer(ours.parameters(), kind, [group])
    options = {"lr": 0.01, "weight_decay": 0.3} | ({"momentum": 0.9} if kind == "sgd" else {})
    reference = (torch.optim.SGD if kind == "sgd" else torch.optim.AdamW)(theirs.parameters(), **options)
    for step in range(6):
        images = torch.randn(4, 3, 5, 5, dtype=dtype)
        for network in (ours, theirs):
            network.zero_grad()
            network[: 1 if step == 2 else None](images).square().mean().backward()  # Once, the head has no gradient.
        optimizer.step(factor=0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_a_dead_units_momentum_ends_at_zero(kind):
    weights = torch.ones(2, requires_grad=True)
    optimizer = Optimizer([weights], kind, [{"params": [weights], "lr": 1e-3, "weight_decay": 0}])
    for step in range(1200):
        weights.grad = torch.tensor([step == 0, 1e-20])
        optimizer.step(1)
    momentum = next(iter(optimizer.tensors().values()))
    live = momentum[1].item()
    optimizer.drop_subnormals()
    assert momentum.tolist() == [0, live]
    assert live > 0


def test_a_module_with_nothing_to_train_may_have_an_optimiser():
    optimizer = build("erm").run.optimizer(torch.nn.Identity())
    optimizer.step(1)
    assert optimizer.tensors() == {}
