"""The one training loop."""

import math
from typing import Any

import numpy as np
import torch

from raydebias.errors import RunError
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.store.cache import digest


def reseed(run: TrainContext, *key: Any) -> None:
    """Derive all random state from `key`. Done for each epoch, this leaves none to checkpoint."""
    seed = int(digest(*key), 16)
    run.rng = np.random.default_rng(seed)
    torch.manual_seed(seed % 2**63)


def train_epoch(method: Method, epoch: int, seed: Any) -> dict[str, float]:
    """Train for epoch number `epoch`, from 0, and return the means of what was logged."""
    run = method.run
    reseed(run, seed, epoch)
    run.step, run.logged, run.shown = epoch * run.steps_per_pass * run.passes, {}, None
    method.train()
    for batch in (batch for _ in range(run.passes) if not method.finished for batch in method.batches()):
        factor = (1 + math.cos(math.pi * run.progress)) / 2 if run.train.schedule == "cosine" else 1
        for update in method.updates(batch):
            _apply(update, run, factor)
        run.step += 1
    run.dist.average_batch_norm(method)
    for optimizer in run.optimizers:
        optimizer.drop_subnormals()
    # Read only here, so that a step never waits for the device.
    means = {name: torch.stack(values).mean().item() for name, values in run.logged.items()}
    for name, mean in means.items():
        if not math.isfinite(mean):
            raise RunError(f"The {name.replace('_', ' ')} became {mean} in epoch {epoch + 1}. Try a lower train.lr.")
    return means


def _apply(update: Update, run: TrainContext, factor: float) -> None:
    parameters = [parameter for optimizer in update.optimizers for parameter in optimizer.parameters]
    for parameter in parameters:
        parameter.grad = None
    update.loss.backward(inputs=parameters)
    run.dist.average(parameter.grad for parameter in parameters if parameter.grad is not None)
    for optimizer in update.optimizers:
        optimizer.step(factor)
    run.log(update.name, update.loss)
