"""The one training loop."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raydebias.errors import RunError
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.optimizer import Optimizer
from raydebias.store.cache import digest

# The mean of the weights is taken over about this many steps, evenly spread.
AVERAGED_STEPS = 100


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
    factor = rate_factor(run)
    for batch in (batch for _ in range(run.passes) if not method.finished for batch in method.batches()):
        factor = rate_factor(run)
        for update in method.updates(batch):
            _apply(update, run, factor)
        if run.step + 1 == run.steps:
            _flush(run, factor)
        _add_to_average(method)
        run.step += 1
    run.loader.pending.clear()
    _flush(run, factor)
    if run.average and epoch + 1 == run.train.epochs:
        method.model.load_state_dict(run.average, strict=False)
    run.dist.average_batch_norm(method)
    for optimizer in run.optimizers:
        optimizer.drop_subnormals()
    # Read only here, so that a step never waits for the device.
    means = {name: torch.stack(values).mean().item() for name, values in run.logged.items()}
    for name, mean in means.items():
        if not math.isfinite(mean):
            raise RunError(f"The {name.replace('_', ' ')} became {mean} in epoch {epoch + 1}. Try a lower train.lr.")
    return means


def rate_factor(run: TrainContext) -> float:
    """The share of the peak learning rate at this step."""
    falling = (1 + math.cos(math.pi * run.progress)) / 2 if run.train.schedule == "cosine" else 1
    return falling * min((run.step + 1) / max(run.train.warmup * run.steps, 1), 1)


def _apply(update: Update, run: TrainContext, factor: float) -> None:
    for optimizer in update.optimizers:
        for parameter in () if optimizer.batches else optimizer.parameters:
            parameter.grad = None
        optimizer.batches += 1
    update.loss.backward(inputs=[parameter for optimizer in update.optimizers for parameter in optimizer.parameters])
    _step([optimizer for optimizer in update.optimizers if optimizer.batches == run.train.accumulate], run, factor)
    run.log(update.name, update.loss)


def _flush(run: TrainContext, factor: float) -> None:
    """Step on what has accumulated, which neither a checkpoint nor the average would hold."""
    _step([optimizer for optimizer in run.optimizers if optimizer.batches], run, factor)


def _step(optimizers: Sequence[Optimizer], run: TrainContext, factor: float) -> None:
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    run.dist.average(parameter.grad for parameter in parameters if parameter.grad is not None)
    for optimizer in (optimizer for optimizer in optimizers if optimizer.batches > 1):
        for gradient in (parameter.grad for parameter in optimizer.parameters if parameter.grad is not None):
            gradient /= optimizer.batches
    if run.train.clip and parameters:
        torch.nn.utils.clip_grad_norm_(parameters, run.train.clip)
    for optimizer in optimizers:
        optimizer.step(factor)


def _add_to_average(method: Method) -> None:
    run = method.run
    span, left = math.ceil(run.train.average * run.steps), run.steps - 1 - run.step
    stride = max(span // AVERAGED_STEPS, 1)
    if 0 <= left < span and left % stride == 0:
        for name, tensor in method.model.state_dict().items():
            if tensor.is_floating_point():
                mean = run.average[name] if name in run.average else run.average.setdefault(name, tensor.clone())
                mean.lerp_(tensor, 1 / ((span - 1 - left) // stride + 1))
