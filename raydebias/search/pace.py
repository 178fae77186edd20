"""Times the real methods and backbones on this machine, with random weights and a few batches of noise."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from raydebias.config.ranges import Tree
from raydebias.config.sections import ModelSpec, Settings, TrainSpec
from raydebias.images.dataset import Split
from raydebias.maths.linear import QuickProducts
from raydebias.methods.base import Method, Stage
from raydebias.methods.context import Tensors
from raydebias.models.backbones import make_encoder
from raydebias.parallel import DistContext
from raydebias.store.cache import digest
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import precision_on
from raydebias.training.loop import run_epoch

TIMED_VALUES = 2**19  # Of the pictures that a backbone is timed on.
TIMED_SECONDS = 0.25  # A network that would take longer for a step is timed on a smaller batch.
MOST_STEPS = 8


@dataclass
class Pace:
    """The seconds for one image."""

    training: float = 0
    predicting: float = 0
    stages: dict[str, float] = field(default_factory=dict)  # For all epochs of each first stage, by its settings.


def _least(work: Callable[[], object], device: torch.device) -> float:
    """The first call also warms up, so it alone counts only where it is long."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 4 * TIMED_SECONDS:
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


class _OnNoise(MethodFactory):
    def __init__(self, shape: tuple[int, ...], rows: int, classes: int, model: ModelSpec, device: torch.device) -> None:
        inputs = torch.randn(rows, *shape) if model.frozen else torch.randint(256, (rows, *shape), dtype=torch.uint8)
        labels = torch.arange(rows) % classes
        guesses = (labels + (torch.arange(rows) % 7 == 0)) % classes
        noise = SimpleNamespace(train=Split(inputs, labels, guesses), start=None, classes=classes)
        noise.true_conflicts = torch.ne
        super().__init__(noise, model, DistContext(device))  # type: ignore[arg-type]
        self.guesses = guesses.to(device)
        self.pace = Pace()

    def per_image(self, work: Callable[[], object]) -> float:
        return _least(work, self.dist.device) / len(self.train)

    def _first_stage(
        self, stage: type[Stage], config: Settings, train: TrainSpec, seed: Any, proxy_predictions: Tensor
    ) -> Tensors:
        method = self.build(stage, config, train, seed, proxy_predictions)
        epochs = 1 if getattr(config, "stop_at", None) else train.epochs  # One that may stop soon does.
        seconds = epochs * self.per_image(lambda: run_epoch(method, 0, seed))
        started = time.perf_counter()
        outputs = method.outputs()
        seconds += (time.perf_counter() - started) / len(self.train)
        self.pace.stages[digest(stage.__name__, config, train)] = seconds
        return outputs


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.encoding = functools.cache(self._encoding)
        self._paces: dict[str, Pace] = {}

    def _encoding(self, backbone: str, side: int, input_size: int | None, precision: str) -> tuple[float, int]:
        """The seconds for one image, and the number of features."""
        encoder, features = make_encoder(backbone, (3, side, side), False, input_size)
        encoder.to(self.device).eval()
        images = torch.rand(max(TIMED_VALUES // 3 // (input_size or side) ** 2, 2), 3, side, side, device=self.device)
        in_bf16 = precision_on(precision, self.device) == "bf16"
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, in_bf16), QuickProducts():
            return _least(lambda: encoder(images), self.device) / len(images), features

    def pace(self, method: type[Method], config: Tree, model: ModelSpec, side: int, classes: int) -> Pace:
        key = digest(method.__module__, method.__name__, config, model, side, classes)
        if key not in self._paces:
            self._paces[key] = self._pace(method, config, model, side, classes)
        return self._paces[key]

    def _pace(self, method: type[Method], config: Tree, model: ModelSpec, side: int, classes: int) -> Pace:
        train = TrainSpec(**config["train"])
        forward, features = self.encoding(model.backbone, side, model.input_size, train.precision)
        affordable = MOST_STEPS * train.batch_size if model.frozen else max(int(TIMED_SECONDS / 3 / forward), 8)
        batch = min(train.batch_size, affordable)
        rows = batch * min(affordable // batch, MOST_STEPS)
        shape = (features,) if model.frozen else (3, side, side)
        factory = _OnNoise(
            shape, rows, min(classes, rows // 2), model.model_copy(update={"pretrained": False}), self.device
        )
        settings = method.Config(**{key: value for key, value in config.items() if key != "train"})
        short = train.model_copy(update={"batch_size": batch, "min_steps": 1, "average": 0})
        built = factory.build(method, settings, short, 0, factory.guesses)
        pace = factory.pace
        pace.training = factory.per_image(lambda: run_epoch(built, 0, 0))
        pace.predicting = factory.per_image(lambda: built.run.predict(built.model, factory.train))
        return pace
