"""What a method is given: data, networks, optimisers, random numbers and first stages."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raydebias.config.sections import ModelSpec, Settings, TrainSpec
from raydebias.errors import RunError
from raydebias.images.batches import Batch, BiasBatch, DrawnBatch, Loader, Rows, as_float, augment, one_ahead
from raydebias.images.dataset import Split
from raydebias.maths.linear import CHUNK
from raydebias.maths.pairing import mix
from raydebias.methods.optimizer import Optimizer, ParameterGroup
from raydebias.models.backbones import make_encoder, trains_channels_last
from raydebias.models.classifier import (
    Classifier,
    WeightAverage,
    decay_groups,
    freeze_early_blocks,
    hold_batch_norm,
    make_head,
)
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.parallel import DistContext

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
Tensors = dict[str, Tensor]
EVALUATION_VALUES = 2**21  # Input values in one evaluation batch: small enough to stay in the CPU's cache.


@dataclass
class TrainContext:
    """One training run. Random numbers come from `rng` alone, so that resuming and workers change nothing."""

    split: Split  # The training images. Its bias is None unless the method declared that it reads it.
    classes: int
    model: ModelSpec
    train: TrainSpec  # With its precision resolved.
    dist: DistContext
    stage_runner: Callable[[type, Settings, dict[str, Any]], Tensors]
    proxy_predictions: Tensor  # For each training image, the class that the proxy gave it.
    conflicting: Tensor | None = None  # Whether each image truly contradicts the shortcut; as for bias.
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    step: int = 0
    own_steps: int | None = None  # In a pass, for a method that does not go over the whole training set.
    optimizers: list[Optimizer] = field(default_factory=list)
    logged: dict[str, list[Tensor]] = field(default_factory=dict)
    shown: Tensor | None = None
    row_wise: bool = False  # The method's own flag.
    start: Tensor | None = None  # The head that gives the logits of the classes' names, which every classifier adds.
    pull: float = 0  # The L2 penalty on the distance from it.
    average: WeightAverage | None = None  # Of the classifier's weights, for `train.average`.
    backbone_parameters: set[Tensor] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.loader = Loader(self.split, self.dist.device)

    @property
    def size(self) -> int:
        return len(self.split)

    @property
    def labels(self) -> Tensor:
        return self.split.labels

    @cached_property
    def class_means(self) -> Tensor:
        """Of a frozen backbone's features."""
        sums = torch.zeros(self.classes, self.split.inputs.shape[1], dtype=self.dtype, device=self.labels.device)
        for inputs, labels in zip(self.split.chunks(CHUNK), self.labels.split(CHUNK), strict=True):
            sums += nn.functional.one_hot(labels, self.classes).T.to(sums) @ inputs.to(sums)
        return sums / self.labels.bincount(minlength=self.classes).clamp(min=1)[:, None]

    @property
    def bias(self) -> Tensor:
        if self.split.bias is None:
            raise RunError("A method gets bias labels only if its `reads_bias` returns True.")
        return self.split.bias

    @property
    def steps_per_pass(self) -> int:
        if self.own_steps:
            return self.own_steps
        steps = math.ceil(self.size / self.train.batch_size)
        return max(1, min(steps, self.size // 2))  # Never so many that a batch would hold one image.

    @property
    def passes(self) -> int:
        """How often an epoch goes over the training set."""
        return math.ceil(self.train.min_steps / self.steps_per_pass)

    @property
    def steps(self) -> int:
        return self.steps_per_pass * self.passes * self.train.epochs

    @property
    def progress(self) -> float:
        """The share of all steps that are done."""
        return min(self.step / self.steps, 1)

    @property
    def dtype(self) -> torch.dtype:
        """Of weights, features and losses. Only networks compute in bf16."""
        return torch.float64 if self.train.precision == "fp64" else torch.float32

    def tensor(self, values: np.ndarray) -> Tensor:
        dtype = self.dtype if values.dtype.kind == "f" else None
        return torch.from_numpy(values).to(self.dist.device, dtype, non_blocking=True)

    def shuffled(self) -> Iterator[Tensor]:
        """One pass's rows, in batches that differ in size by one at most."""
        return iter(self.permutation(self.rng).tensor_split(self.steps_per_pass))

    def permutation(self, rng: np.random.Generator) -> Tensor:
        return self.tensor(rng.permutation(self.size))

    def sample(self, rows: Tensor, count: int) -> Tensor:
        """`count` of `rows`, with replacement."""
        return rows[self.tensor(self.rng.integers(len(rows), size=count))]

    def weighted(self, weights: Tensor) -> Iterator[Tensor]:
        """One pass's rows, drawn with replacement in proportion to `weights`."""
        return iter(self.weighted_rows(weights, self.rng).tensor_split(self.steps_per_pass))

    def weighted_rows(self, weights: Tensor, rng: np.random.Generator) -> Tensor:
        chances = weights.double().cpu().numpy()
        return self.tensor(rng.choice(self.size, self.size, p=chances / chances.sum()))

    def own_rng(self) -> np.random.Generator:
        """For draws that take more or fewer numbers as the settings go. `rng` then moves alike in all trials."""
        return np.random.default_rng(self.rng.integers(2**63))

    def each_step(self, value: float) -> Tensor:
        """A setting, as a stackable method draws it."""
        return torch.full((self.steps_per_pass,), value, dtype=self.dtype, device=self.dist.device)

    def prefetch(self, rows: Tensor) -> Tensor:
        """Start loading what `inputs` will be asked for, and return the rows."""
        self.loader.prefetch(rows, self._own(len(rows)))
        return rows

    def inputs(self, rows: Tensor) -> Tensor:
        """Augmented. Under a row-wise method, the rows of other workers are left black."""
        if rows.ndim == 2:  # Each trial of a stack has its own rows, and the augmentation that it would have alone.
            trials, count = rows.shape
            inputs = self.loader.load(rows.flatten(), slice(None))
            return self._augmented(inputs, count, list(range(count)) * trials).unflatten(0, rows.shape)
        own = self._own(len(rows))
        inputs = self._augmented(self.loader.load(rows, own), len(rows), own)
        if own == slice(None):
            return inputs
        whole = inputs.new_zeros(len(rows), *inputs.shape[1:])
        whole[own] = inputs
        return whole

    def _augmented(self, inputs: Tensor, count: int, own: Rows) -> Tensor:
        if self.train.augments:
            inputs = augment(inputs, self.train, self.rng, count, own)
        if not self.model.frozen:
            for name in self.model.ignores:
                inputs = NUISANCES[name].augment(inputs, self.rng, count, own)
        return self._as_input(inputs)

    def mixed(self, first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
        """Inputs mixed row by row. TensorBoard is shown some."""
        mixed = mix(first, second, weight, self.split.inputs.ndim - 1)
        self.show(first, second, mixed)
        return mixed

    def drawn_batches(self, shared: Tensors, stacked: Tensors | None = None) -> Iterator[DrawnBatch]:
        """Cuts a pass into steps. `stacked` have a leading axis of trials. Rows under a name in `rows` load ahead."""
        parts = {name: each.tensor_split(self.steps_per_pass) for name, each in shared.items()}
        parts |= {name: each.tensor_split(self.steps_per_pass, dim=1) for name, each in (stacked or {}).items()}
        loaded = [name for name in shared if name.endswith("rows")]

        def step(number: int) -> Tensors:
            drawn = {name: each[number] for name, each in parts.items()}
            for name in loaded:
                self.prefetch(drawn[name])
            return drawn

        for drawn in one_ahead(map(step, range(self.steps_per_pass))):
            rows = drawn["rows"]
            yield DrawnBatch(rows, self.inputs(rows), self.labels[rows], drawn)

    def batches(self, steps: Iterable[Tensor]) -> Iterator[Batch]:
        """A batch for each step's rows. The next one loads while this one trains."""
        return map(self.batch, one_ahead(map(self.prefetch, steps)))

    def batch(self, rows: Tensor) -> Batch:
        if self.split.bias is None:
            return Batch(rows, self.inputs(rows), self.labels[rows])
        return BiasBatch(rows, self.inputs(rows), self.labels[rows], self.split.bias[rows])

    def classifier(self, outputs: int | None = None, backbone: str | None = None) -> Classifier:
        """A new network as the `model` section describes it, or with another backbone from scratch."""
        encoder, features = self.encoder(backbone)
        return self.wrap(encoder, features, outputs)

    def encoder(self, backbone: str | None = None) -> tuple[nn.Module, int]:
        """A new encoder for `wrap`, and its number of features."""
        shape = self.split.inputs.shape[1:]
        if self.model.frozen:
            return nn.Identity(), shape[0]
        usual = backbone in (None, self.model.backbone)
        pretrained = bool(self.model.pretrained) and usual
        encoder, features = make_encoder(backbone or self.model.backbone, shape, pretrained, self.model.input_size)
        if pretrained and self.train.trained_blocks is not None:
            freeze_early_blocks(encoder, self.train.trained_blocks)
        if usual:
            self.backbone_parameters.update(encoder.parameters())
        return encoder, features

    def wrap(self, encoder: nn.Module, features: int, outputs: int | None = None) -> Classifier:
        """Any encoder under a new head, run at this run's precision and across its workers."""
        head = make_head(features, int(self.model.head_width), outputs or self.classes)
        # Only on the MLP is the head a large part of the work.
        head.trains_in_bf16 = self.model.backbone == "mlp" and self.train.precision == "bf16"
        if self.model.frozen and not self.model.head_width and outputs is None:
            # It needs no random start, and at a low learning rate would never lose one.
            for parameter in head.parameters():
                nn.init.zeros_(parameter)
        if outputs is None:
            head.start = self.start
        encoder = self.dist.synchronise_batch_norm(encoder)
        if self.train.fine_tunes and not self.backbone_parameters.isdisjoint(encoder.parameters()):
            # A head that was fitted on frozen features is right only under their statistics.
            hold_batch_norm(encoder, everywhere=self.train.head_start != "random")
        if trains_channels_last(encoder):
            encoder.to(memory_format=torch.channels_last)
        return self.place(Classifier(encoder, features, head, self._execute))

    def place(self, module: Any) -> Any:
        return module.to(self.dist.device, self.dtype)

    def optimizer(self, *modules: nn.Module, lr: float | None = None, kind: str | None = None) -> Optimizer:
        """An optimiser as the `train` section describes it. The loop schedules and checkpoints it."""
        network = nn.ModuleList(modules)
        groups = self._parameter_groups(network, lr or self.train.lr)
        optimizer = Optimizer(network.parameters(), kind or self.train.optimizer, groups)
        self.optimizers.append(optimizer)
        return optimizer

    def _parameter_groups(self, network: nn.Module, lr: float) -> list[ParameterGroup]:
        """One for each weight decay and learning rate."""
        groups = []
        for group in decay_groups(network, self.train.weight_decay, self.train.decay_norms):
            backbone = [parameter for parameter in group["params"] if parameter in self.backbone_parameters]
            others = [parameter for parameter in group["params"] if parameter not in self.backbone_parameters]
            if backbone:
                groups.append(group | {"params": backbone, "lr": self.train.backbone_lr_scale * lr})
            if others:
                groups.append(group | {"params": others, "lr": lr})
        return groups

    @torch.no_grad()
    def predict(self, network: nn.Module, inputs: Tensor | Split | None = None, rows_axis: int = 0) -> Tensor:
        """A network's outputs in evaluation mode for stored inputs: by default the whole training set."""
        values = EVALUATION_VALUES
        if self.dist.device.type != "cpu":
            values *= 4
        rows = max(values // self.split.inputs[0].numel(), self.train.batch_size)
        if inputs is None:
            inputs = self.split
        chunks = inputs.split(rows) if isinstance(inputs, Tensor) else inputs.chunks(rows)
        training = network.training
        network.eval()
        outputs = torch.cat([network(self._as_input(chunk.to(self.dist.device))) for chunk in chunks], rows_axis)
        network.train(training)
        return outputs

    def first_stage(self, stage: type, config: Settings, **train: Any) -> Tensors:
        """The outputs of a Stage, trained with these changes to the default `train` section, or cached."""
        return self.stage_runner(stage, config, train)

    def log(self, name: str, value: Tensor) -> None:
        """Add to a scalar whose mean over the epoch goes to TensorBoard."""
        self.logged.setdefault(name, []).append(value.detach())

    def show(self, first: Tensor, second: Tensor, mixed: Tensor) -> None:
        """Offer pairs and their mixtures to TensorBoard, which gets the first of each epoch."""
        if self.shown is None and mixed.ndim >= 4:
            count = min(16, max(mixed.shape[-4] // self.dist.size, 1))
            parts = torch.broadcast_tensors(*(each.narrow(-4, 0, count) for each in (first, second, mixed)))
            self.shown = torch.stack(parts, dim=-5).detach()

    def _own(self, count: int) -> Rows:
        shared = self.row_wise and self.dist.size > 1 and not self.model.frozen
        return self.dist.own_rows(count) if shared else slice(None)

    def _as_input(self, stored: Tensor) -> Tensor:
        return as_float(stored, self.dtype if self.model.frozen else DTYPES[self.train.precision])

    def _execute(self, encoder: nn.Module, inputs: Tensor) -> Tensor:
        if self.model.frozen:
            return inputs

        def encode(rows: Tensor) -> Tensor:
            with torch.autocast(self.dist.device.type, torch.bfloat16, self.train.precision == "bf16"):
                return encoder(rows).to(self.dtype)

        return self.dist.map_rows(encode, inputs)


class DrawingContext(TrainContext):
    """For a trial in a stack, which only draws batches. Its weights and their optimiser are the stack's."""

    def classifier(self, outputs: int | None = None, backbone: str | None = None) -> Any:
        return None

    def optimizer(self, *modules: nn.Module, lr: float | None = None, kind: str | None = None) -> Any:
        return None
