"""Trains a Method in the epoch loop, with a score and a checkpoint after each epoch."""

import dataclasses
import functools
import io
import math
import time
from collections.abc import Generator
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from raydebias.config.sections import TrainSpec
from raydebias.learners.bank import starting_heads
from raydebias.learners.base import EpochResult, Learner, Task, Trained
from raydebias.methods.base import Method
from raydebias.methods.context import TrainContext
from raydebias.models.classifier import Classifier, start_as_linear
from raydebias.selection.validation import TrainingSet
from raydebias.training import checkpoint
from raydebias.training.bank import on_features
from raydebias.training.factory import diagnose
from raydebias.training.hardware import full_precision
from raydebias.training.loop import train_epoch


class EpochLearner(Learner):
    train_keys = tuple(TrainSpec.model_fields)

    def __init__(self, method: type[Method]) -> None:
        self.method = method
        self.Config = method.Config
        self.train_defaults = method.train_defaults
        self.needs_pixels = method.needs_pixels
        self.needs_hidden_layer = method.needs_hidden_layer
        self.__doc__ = method.__doc__

    def reads_bias(self, config: Any) -> bool:
        return self.method.reads_bias(config)

    def learn(self, task: Task) -> Generator[EpochResult, None, Trained]:
        """The models of all folds advance together, so that each epoch has a score and one checkpoint."""
        started = time.perf_counter()
        validation = task.validation
        sets = validation.training_sets(self.method, task.train.probe)
        methods = self._build(task, sets)
        shipped = methods[-1]
        factory = sets[-1].factory
        history, note = _restore(methods, task)
        for report in history:
            yield EpochResult(**report)
        if history:
            started -= history[-1]["seconds"]

        last_saved = -math.inf
        for index in range(len(history), task.train.epochs):
            logs = [train_epoch(method, index, task.seed) for method in methods]
            logits = validation.held_out(methods)
            objective = validation.score(logits, task.objective)
            metrics = {f"train/{name}": mean for name, mean in logs[-1].items()}
            metrics |= validation.accuracies(logits)
            metrics |= diagnose(shipped, factory.train, factory.dataset)
            stage_curves = factory.stage_curves if index == 0 else []
            epoch = EpochResult(index + 1, objective, time.perf_counter() - started, metrics, stage_curves)
            history.append(dataclasses.asdict(epoch))
            if factory.dist.leads and time.monotonic() >= last_saved + task.checkpoints.write_interval:
                checkpoint.save(methods, history, task.checkpoints)
                last_saved = time.monotonic()
            if index == 0:
                epoch = dataclasses.replace(epoch, picture=mixtures_picture(shipped.run.shown), note=note)
            yield epoch

        # The last epoch gives both the score and the weights: choosing the best epoch would fit the noise.
        return Trained(
            model=shipped.model,
            head_width=int(factory.model.head_width),
            objective=history[-1]["objective"],
            predict=functools.partial(predict_as_saved, shipped.run, shipped.model),
            held_out=functools.partial(validation.held_out, methods),
        )

    def _build(self, task: Task, sets: list[TrainingSet]) -> list[Method]:
        starts_from_head = task.train.head_start != "random"
        methods = []
        for factory, guesses in sets:
            if starts_from_head:  # A linear head takes two hidden units for each class.
                width = max(int(factory.model.head_width), 2 * factory.dataset.classes)
                factory.model = factory.model.model_copy(update={"head_width": width})
            methods.append(factory.build(self.method, task.config, task.train, task.seed, guesses))
        if starts_from_head:
            whole = task.validation.factory
            features = on_features(whole.dataset, whole.model, whole.dist)
            heads = starting_heads(features, task.validation, plain=task.train.head_start == "plain")
            for method, head in zip(methods, heads, strict=True):
                start_as_linear(method.model.head, head)
        return methods


def _restore(methods: list[Method], task: Task) -> tuple[list[dict[str, Any]], str]:
    """The reports that the checkpoint covers, and a note for the user."""
    try:
        return checkpoint.restore(methods, task.checkpoints), ""
    except SafetensorError:
        return [], f"The checkpoint in {task.checkpoints} is damaged, so that run starts again."


def predict_as_saved(run: TrainContext, model: Classifier, inputs: Tensor) -> Tensor:
    """Once training is over. The model's encoder takes its precision from the run."""
    run.train = run.train.model_copy(update={"precision": full_precision(run.train.precision)})
    return run.predict(model, inputs)


def mixtures_picture(rows: Tensor | None) -> bytes | None:
    """Images above, their partners below them, and the mixtures at the bottom, as a PNG."""
    if rows is None:
        return None
    sheet = rows.float().permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    image = Image.fromarray((sheet * 255).round().clamp(0, 255).to(torch.uint8).cpu().numpy())
    image.thumbnail((1024, 1024))
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()
