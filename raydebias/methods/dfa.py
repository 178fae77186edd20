from collections.abc import Iterator
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.images.batches import Batch
from raydebias.maths.losses import generalized_cross_entropy
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.parts.difficulty import Difficulty, DifficultyConfig
from raydebias.models.backbones import Copies
from raydebias.models.classifier import Classifier, make_head


class Dfa(Method):
    """Separates intrinsic from bias features, and swaps the latter between images (Lee et al., 2021)."""

    class Config(DifficultyConfig):
        bias_weight: float = Field(10.0, ge=0, description="λ, the weight of the GCE losses")
        swap_weight: float = Field(1.0, ge=0, description="Weight of the losses on swapped features")
        swap_after: float = Field(0.2, ge=0, le=1, description="Share of training before swapping starts")

    train_defaults: ClassVar = {"lr": 1e-3}
    finds_conflicts = True
    needs_pixels = True  # A frozen backbone leaves no encoders to tell the two kinds of feature apart.
    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.biased_head = run.place(make_head(self.model.feature_size, int(run.model.head_width), run.classes))
        self.biased_optimizer = run.optimizer(self.biased_head)
        self.difficulty = Difficulty(config.momentum, run)

    def make_model(self) -> Classifier:
        intrinsic, size = self.run.encoder()
        bias, _ = self.run.encoder()
        return self.run.wrap(Copies([intrinsic, bias]), 2 * size)

    def updates(self, batch: Batch) -> Iterator[Update]:
        run = self.run
        labels = batch.labels
        intrinsic, bias = self.model.features(batch.inputs).chunk(2, dim=1)
        logits, biased_logits = self._heads(intrinsic, bias)
        weights = self.difficulty.weights(batch, biased_logits, logits)
        loss = self._loss(logits, biased_logits, labels, labels, weights)
        if run.progress >= self.config.swap_after:
            donors = run.tensor(run.rng.permutation(len(labels)))
            logits, biased_logits = self._heads(intrinsic, bias[donors])
            swapped = self._loss(logits, biased_logits, labels, labels[donors], weights)
            loss = loss + self.config.swap_weight * swapped
        yield Update(loss, self.optimizer, self.biased_optimizer)

    def _heads(self, intrinsic: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Each head sees both vectors, and trains only its own encoder."""
        return (
            self.model.head(torch.cat([intrinsic, bias.detach()], dim=1)),
            self.biased_head(torch.cat([intrinsic.detach(), bias], dim=1)),
        )

    def _loss(self, logits: Tensor, biased: Tensor, labels: Tensor, bias_labels: Tensor, weights: Tensor) -> Tensor:
        biased_losses = generalized_cross_entropy(biased, bias_labels, self.config.gce_q)
        losses = weights * F.cross_entropy(logits, labels, reduction="none")
        return (losses + self.config.bias_weight * biased_losses).mean()
