"""Builds methods and first stages on one dataset, for one rank."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from raydebias.data.batches import resident
from raydebias.data.dataset import Dataset, Split
from raydebias.methods.base import Method, Stage
from raydebias.methods.run import Run, Tensors
from raydebias.models.weights import pack, unpack
from raydebias.parallel import World
from raydebias.spec.sections import ModelSpec, Settings, TrainSpec
from raydebias.store.cache import digest
from raydebias.training import stage_cache
from raydebias.training.diagnostics import diagnose
from raydebias.training.features import model_inputs
from raydebias.training.hardware import describe_device, with_precision
from raydebias.training.loop import reseed, train_epoch

# Raise this whenever the loop would train a first stage differently.
STAGE_VERSION = 1


class Session:
    def __init__(self, dataset: Dataset, model: ModelSpec, world: World) -> None:
        self.dataset = dataset
        self.model = model
        self.world = world
        self.train = self.load("train", dataset.train)
        self.val = self.load("val", dataset.val)
        self.stage_curves: list[dict[str, float]] = []  # For each epoch of the first stages.

    def load(self, name: str, split: Split) -> Split:
        device = self.world.device
        inputs = model_inputs(self.dataset, name, split, self.model, device).inputs
        bias = None if split.bias is None else split.bias.to(device)
        return Split(resident(inputs, device), split.labels.to(device), bias)

    def build(
        self,
        method: type[Method],
        config: Settings,
        train: TrainSpec,
        seed: Any,
        proxy_predictions: Tensor,
        split: Split | None = None,
    ) -> Any:
        """A method ready for its first epoch. It sees bias labels only if it declares that it reads them."""
        train = with_precision(train, self.world.device)
        split = split or self.train
        if not method.reads_bias(config):
            split = dataclasses.replace(split, bias=None)

        def first_stage(stage: type, stage_config: Settings, changes: dict[str, Any]) -> Tensors:
            inherited = {"batch_size": train.batch_size, "min_steps": train.min_steps, "precision": train.precision}
            plain = {"lr": 1e-3, "weight_decay": 0, "schedule": "constant"}
            settings = TrainSpec(**plain | inherited | changes)
            # Whether the stage is cached must not move the method's own random numbers.
            with torch.random.fork_rng(devices=[]):
                return self._first_stage(stage, stage_config, settings, seed, proxy_predictions)

        classes = len(self.dataset.classes)
        run = Run(split, classes, self.model, train, self.world, first_stage, proxy_predictions)
        if split.bias is not None:
            run.conflicting = self.dataset.conflicting(split.labels, split.bias)
        reseed(run, seed, "build")
        return method(config, run)

    def _first_stage(
        self, stage: type[Stage], config: Settings, train: TrainSpec, seed: Any, proxy_predictions: Tensor
    ) -> Tensors:
        seed = [seed, stage.__name__]

        def compute() -> bytes:
            method = self.build(stage, config, train, seed, proxy_predictions)
            curves = []
            for epoch in range(train.epochs):
                logged = {f"stage/{name}": mean for name, mean in train_epoch(method, epoch, seed).items()}
                curves.append(logged | diagnose(method, self.dataset))
                if method.finished:
                    break
            return pack(method.outputs(), curves)

        hardware = (
            describe_device(self.world.device),
            self.world.size,
            torch.get_num_threads(),
            torch.__version__,
        )
        code = (STAGE_VERSION, inspect.getsource(stage))
        key = digest(code, config, train, seed, self.model, self.dataset.fingerprint, hardware)
        outputs, curves = unpack(stage_cache.cached(key, self.world, compute))
        self.stage_curves += curves
        return {name: tensor.to(self.world.device) for name, tensor in outputs.items()}
