"""Short runs on all but one part of the training set, so that each image is judged by a network that never saw it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec, TrainSpec
from raydebias.data.batches import Batch
from raydebias.data.dataset import Split
from raydebias.maths.weighting import boost_for
from raydebias.methods.parts.stages import ShortcutStage
from raydebias.selection.folds import assign_folds
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch

# Smaller data gets smaller batches, and then several passes, so that an epoch has at least this many steps.
STEPS_PER_EPOCH = 100
# Where the batch is given, as for a deep network, whose steps cost much however small they are.
DEEP_STEPS_PER_EPOCH = 10


def deep_batch_size(images: int) -> int:
    return min(max(images // (2 * DEEP_STEPS_PER_EPOCH), 16), 256)


class FoldLearner(ShortcutStage):
    """Trains on `rows` alone, without copying their images."""

    rows: Tensor
    passes: int
    favoured: Tensor | None = None  # Which of the rows fill half of each batch.
    row_wise = True

    def batches(self) -> Iterator[Batch]:
        run, count, passes = self.run, len(self.rows), self.passes
        if self.favoured is None:
            order = np.concatenate([run.rng.permutation(count) for _ in range(passes)])
        else:
            chances = np.where(self.favoured.numpy(), boost_for(self.favoured, 0.5), 1)
            order = run.rng.choice(count, count * passes, p=chances / chances.sum())
        return run.batches(self.rows[run.tensor(order)].tensor_split(run.steps_per_pass))

    def logits(self, inputs: Split) -> Tensor:
        return self.run.predict(self.model, inputs).float().cpu()


def fold_learner(
    factory: MethodFactory, spec: ProxySpec, precision: str, fold: int, rows: Tensor, schedule: str = "constant"
) -> FoldLearner:
    batch_size = spec.batch_size or min(max(len(rows) // STEPS_PER_EPOCH, 16), 256)
    train = TrainSpec(
        epochs=spec.epochs,
        min_steps=1,  # The learner counts its own passes.
        batch_size=batch_size,
        lr=spec.lr,
        weight_decay=0,
        schedule=schedule,
        precision=precision,
    )
    config = ShortcutStage.Config(q=spec.q)
    learner = factory.build(FoldLearner, config, train, [spec.seed, "proxy", fold], factory.train.labels)
    learner.rows = rows.to(factory.dist.device)
    steps = DEEP_STEPS_PER_EPOCH if spec.batch_size else STEPS_PER_EPOCH
    learner.passes = -(-steps * min(batch_size, len(rows)) // len(rows))
    drawn = len(rows) * learner.passes
    learner.run.own_steps = max(1, min(-(-drawn // batch_size), drawn // 2))
    return learner


def cross_fit(
    factory: MethodFactory, spec: ProxySpec, precision: str, favoured: Tensor | None = None, schedule: str = "constant"
) -> tuple[list[FoldLearner], Tensor]:
    """Each fold's network, and the out-of-fold logits of the training set."""
    train, learners = factory.train, []
    folds = assign_folds(train.labels, factory.dataset.units("train"), spec.folds, spec.seed).cpu()
    held_out = torch.zeros(len(train), len(factory.dataset.classes))
    for fold in range(int(folds.max()) + 1):
        learner = fold_learner(factory, spec, precision, fold, (folds != fold).nonzero().squeeze(1), schedule)
        learner.favoured = None if favoured is None else favoured[folds != fold]
        for epoch in range(spec.epochs):
            train_epoch(learner, epoch, [spec.seed, "proxy", fold])
        held_out[folds == fold] = learner.logits(train.where((folds == fold).to(train.labels.device)))
        learners.append(learner)
    return learners, held_out
