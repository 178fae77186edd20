"""Short runs on all but one part of the training set, so that each image is judged by a network that never saw it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec, TrainSpec
from raydebias.data.batches import Batch
from raydebias.data.dataset import Split
from raydebias.maths.weighting import boost_for
from raydebias.methods.parts.stages import ShortcutStage
from raydebias.models.backbones import BUILT_IN
from raydebias.selection.folds import assign_folds
from raydebias.selection.proxies.base import ProxyInputs
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch

# Smaller data gets smaller batches, and then several passes, so that an epoch has at least this many steps.
STEPS_PER_EPOCH = 100
# Where the batch is given, as for a deep network, whose steps cost much however small they are.
DEEP_STEPS_PER_EPOCH = 10
SMALLEST_BATCH = 16
LARGEST_BATCH = 256


def _batch_size(images: int, steps: int) -> int:
    return min(max(images // steps, SMALLEST_BATCH), LARGEST_BATCH)


class FoldNetwork(ShortcutStage):
    """Trains on `rows` alone, without copying their images."""

    rows: Tensor
    passes: int
    favoured: Tensor | None = None  # Which of the rows fill half of each batch.
    row_wise = True

    def batches(self) -> Iterator[Batch]:
        run = self.run
        count = len(self.rows)
        if self.favoured is None:
            order = np.concatenate([run.rng.permutation(count) for _ in range(self.passes)])
        else:
            chances = np.where(self.favoured.numpy(), boost_for(self.favoured, 0.5), 1)
            order = run.rng.choice(count, count * self.passes, p=chances / chances.sum())
        return run.batches(self.rows[run.tensor(order)].tensor_split(run.steps_per_pass))

    def logits(self, inputs: Split) -> Tensor:
        return self.run.predict(self.model, inputs).float().cpu()


@dataclass(frozen=True)
class FoldTrainer:
    factory: MethodFactory  # On the training split.
    spec: ProxySpec
    precision: str
    schedule: str = "constant"

    @classmethod
    def of(cls, inputs: ProxyInputs) -> "FoldTrainer":
        factory = MethodFactory(inputs.trained, inputs.model, inputs.dist)
        spec = inputs.spec
        is_deep = not inputs.model.frozen and inputs.model.backbone not in BUILT_IN
        if is_deep and not spec.batch_size:
            # At most the classifier's batch, which must fit the GPU anyway.
            suited = _batch_size(len(factory.train), 2 * DEEP_STEPS_PER_EPOCH)
            spec = spec.model_copy(update={"batch_size": min(suited, inputs.train.batch_size)})
        return cls(factory, spec, inputs.train.precision)

    def network(self, fold: int, rows: Tensor) -> FoldNetwork:
        """An untrained one, for these rows of the training set."""
        factory = self.factory
        spec = self.spec
        batch_size = spec.batch_size or _batch_size(len(rows), STEPS_PER_EPOCH)
        train = TrainSpec(
            epochs=spec.epochs,
            min_steps=1,  # The network counts its own passes.
            batch_size=batch_size,
            lr=spec.lr,
            weight_decay=0,
            schedule=self.schedule,
            precision=self.precision,
        )
        config = ShortcutStage.Config(q=spec.q)
        network = factory.build(FoldNetwork, config, train, [spec.seed, "proxy", fold], factory.train.labels)
        network.rows = rows.to(factory.dist.device)
        steps = DEEP_STEPS_PER_EPOCH if spec.batch_size else STEPS_PER_EPOCH
        network.passes = math.ceil(steps * min(batch_size, len(rows)) / len(rows))
        drawn = len(rows) * network.passes
        network.run.own_steps = max(1, min(math.ceil(drawn / batch_size), drawn // 2))
        return network

    def cross_fit(self, favoured: Tensor | None = None) -> tuple[list[FoldNetwork], Tensor]:
        """Each fold's network, and the out-of-fold logits of the training set."""
        train = self.factory.train
        dataset = self.factory.dataset
        folds = assign_folds(train.labels, dataset.units("train"), self.spec.folds, self.spec.seed).cpu()
        held_out = torch.zeros(len(train), len(dataset.classes))
        networks = []
        for fold in range(int(folds.max()) + 1):
            inside = folds == fold
            network = self.network(fold, (~inside).nonzero().squeeze(1))
            if favoured is not None:
                network.favoured = favoured[~inside]
            for epoch in range(self.spec.epochs):
                train_epoch(network, epoch, [self.spec.seed, "proxy", fold])
            held_out[inside] = network.logits(train.where(inside.to(train.labels.device)))
            networks.append(network)
        return networks, held_out
