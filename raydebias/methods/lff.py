from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from raydebias.images.batches import Batch
from raydebias.maths.losses import generalized_cross_entropy
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.parts.difficulty import Difficulty, DifficultyConfig


class Lff(Method):
    """Learning from Failure: weights up what a second, biased network finds hard (Nam et al., 2020)."""

    Config: ClassVar[type[DifficultyConfig]] = DifficultyConfig
    train_defaults: ClassVar = {"lr": 1e-3}
    finds_conflicts = True
    row_wise = True

    def __init__(self, config: DifficultyConfig, run: TrainContext) -> None:
        super().__init__(config, run)
        self.biased_model = run.classifier()
        self.biased_optimizer = run.optimizer(self.biased_model)
        self.difficulty = Difficulty(config.momentum, run)

    def updates(self, batch: Batch) -> Iterator[Update]:
        biased_logits = self.biased_model(batch.inputs)
        logits = self.model(batch.inputs)
        weights = self.difficulty.weights(batch, biased_logits, logits)
        biased_loss = generalized_cross_entropy(biased_logits, batch.labels, self.config.gce_q).mean()
        yield Update(biased_loss, self.biased_optimizer, name="biased_loss")
        loss = (weights * F.cross_entropy(logits, batch.labels, reduction="none")).mean()
        yield Update(loss + self.added_loss(batch), self.optimizer)

    def added_loss(self, batch: Batch) -> Tensor | float:
        return 0.0
