"""The one training loop."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.errors import RunError
from raydebias.images.batches import Batch
from raydebias.maths.linear import VARIANCE_PENALTY
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.optimizer import Optimizer
from raydebias.models.classifier import WeightAverage
from raydebias.store.cache import digest
from raydebias.training.stack import StackOptimizer

# The mean of the weights is taken over about this many steps, evenly spread.
AVERAGED_STEPS = 100
VARIANCE_ROWS = 48  # That estimate the variance within classes at each step. The next step takes their neighbours.


def reseed(run: TrainContext, *key: Any) -> None:
    """Derive all random state from `key`. Done for each epoch, this leaves none to checkpoint."""
    seed = int(digest(*key), 16)
    run.rng = np.random.default_rng(seed)
    torch.manual_seed(seed % 2**63)


def train_epoch(method: Method, epoch: int, seed: Any) -> dict[str, float]:
    """Train for epoch number `epoch`, from 0, and return the means of what was logged."""
    means = {name: mean.mean().item() for name, mean in run_epoch(method, epoch, seed).items()}
    fault = divergence(means, epoch)
    if fault:
        raise RunError(fault)
    return means


def divergence(means: dict[str, float], epoch: int) -> str | None:
    for name, mean in means.items():
        if not math.isfinite(mean):
            return f"The {name.replace('_', ' ')} became {mean} in epoch {epoch + 1}. Try a lower train.lr."
    return None


def run_epoch(method: Method, epoch: int, seed: Any) -> dict[str, Tensor]:
    """The means of what was logged, which a stack has for each trial. No step waits for the device to read them."""
    run = method.run
    reseed(run, seed, epoch)
    run.step = epoch * run.steps_per_pass * run.passes
    run.logged = {}
    run.shown = None
    method.train()
    factor = rate_factor(run)
    for batch in _epochs_batches(method):
        factor = rate_factor(run)
        for update in method.updates(batch):
            _apply(update, run, factor)
        if run.step + 1 == run.steps:
            _flush(run, factor)
        _add_to_average(method)
        run.step += 1
    run.loader.pending.clear()
    _flush(run, factor)
    if run.average is not None and epoch + 1 == run.train.epochs:
        method.model.load_state_dict(run.average.tensors(), strict=False)
    run.dist.average_batch_norm(method)
    for optimizer in run.optimizers:
        optimizer.drop_subnormals()
    return {name: torch.stack(values).mean(dim=0) for name, values in run.logged.items()}


def _epochs_batches(method: Method) -> Iterator[Batch]:
    for _ in range(method.run.passes):
        if method.finished:
            return
        yield from method.batches()


def rate_factor(run: TrainContext) -> float:
    """The share of the peak learning rate at this step."""
    warm_up_steps = max(run.train.warmup * run.steps, 1)
    factor = min((run.step + 1) / warm_up_steps, 1)
    if run.train.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * run.progress)) / 2
    return factor


def _apply(update: Update, run: TrainContext, factor: float) -> None:
    parameters = []
    for optimizer in update.optimizers:
        if optimizer.batches == 0:
            optimizer.zero_grad()
        optimizer.batches += 1
        parameters += optimizer.parameters
    # A stack has a loss for each trial, and each reaches only its own weights.
    is_stack = any(isinstance(optimizer, StackOptimizer) for optimizer in update.optimizers)
    loss = update.loss.sum() if is_stack else update.loss
    loss.backward(inputs=parameters)
    due = [optimizer for optimizer in update.optimizers if optimizer.batches == run.train.accumulate]
    _step(due, run, factor)
    run.log(update.name, update.loss)


def _flush(run: TrainContext, factor: float) -> None:
    """Step on what has accumulated, which neither a checkpoint nor the average would hold."""
    _step([optimizer for optimizer in run.optimizers if optimizer.batches], run, factor)


def _step(optimizers: Sequence[Optimizer], run: TrainContext, factor: float) -> None:
    parameters = []
    gradients = []
    for optimizer in optimizers:
        parameters += optimizer.parameters
        gradients += optimizer.gradients()
    run.dist.average(gradients)
    for optimizer in optimizers:
        if optimizer.batches > 1:
            for gradient in optimizer.gradients():
                gradient /= optimizer.batches
    if run.start is not None:
        _hold_near_start(parameters, run)
    if run.train.clip and parameters:
        torch.nn.utils.clip_grad_norm_(parameters, run.train.clip)
    for optimizer in optimizers:
        optimizer.step(factor)


@torch.no_grad()
def _hold_near_start(parameters: Sequence[Tensor], run: TrainContext) -> None:
    """Adds the gradients of the two penalties that `logistic_heads` has. Only the run's own images take part."""
    count = min(VARIANCE_ROWS, run.size)
    rows = (torch.arange(count, device=run.labels.device) * run.size // count + run.step) % run.size
    residuals = run.split.take(rows).to(run.class_means) - run.class_means[run.labels[rows]]
    for parameter in parameters:
        if parameter.grad is None:
            continue
        parameter.grad.add_(parameter, alpha=run.pull)
        if parameter.shape[-1:] == residuals.shape[1:]:  # A layer that takes the features.
            parameter.grad.add_(parameter @ residuals.T @ residuals, alpha=VARIANCE_PENALTY / count)


def _add_to_average(method: Method) -> None:
    run = method.run
    span = math.ceil(run.train.average * run.steps)
    stride = max(span // AVERAGED_STEPS, 1)
    steps_left = run.steps - 1 - run.step
    if not 0 <= steps_left < span or steps_left % stride != 0:
        return
    if run.average is None:
        run.average = WeightAverage(method.model)
    run.average.add(earlier=(span - 1 - steps_left) // stride)
