from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.data.batches import Batch
from raydebias.data.loading import one_ahead
from raydebias.errors import RunError
from raydebias.maths.bilevel import after_inner_step
from raydebias.maths.losses import mixed_cross_entropy
from raydebias.maths.pairing import contradicting_partners, mix
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.parts.mixing import Mixing, Uniform
from raydebias.methods.parts.splits import ByOracle, ByProxy, SplitRule
from raydebias.methods.parts.stages import ContrastiveEncoder


class RandomPairs(Settings):
    """The paper's: any image of B with any of U, and their labels mixed too."""

    kind: Literal["random"] = "random"


class ContradictingPairs(Settings):
    """Each image of B with its SelecMix partner from U, under the partner's label."""

    kind: Literal["contradicting"] = "contradicting"
    temperature: float = Field(0.2, ge=0.001, description="τ of the auxiliary model's contrastive loss")
    q: float = Field(0.7, ge=0, le=1, description="How strongly GSC favours easy pairs")
    epochs: int = Field(1, ge=1, le=10_000, description="Of the auxiliary model")


class Pairs(NamedTuple):
    first: Tensor
    second: Tensor | None  # None leaves the first images unmixed.
    labelled: Tensor  # The rows whose labels stand for the first images.
    weight: Tensor  # λ, of the first images.


class MetaMixup(Method):
    """Weights the unbiased images up, and meta-learns on mixtures (Ragonesi, Morerio and Murino, 2023).

    Departures, by default: the proxy makes the split, and the mixed loss reaches the backbone.
    """

    class Config(Settings):
        gamma: float = Field(0.85, gt=0, lt=1, description="Weight of U's loss; some splits use it too")
        zeta: float = Field(1.0, ge=0, description="Weight of the mixed loss; 0 leaves the meta step out")
        inner_lr: float = Field(1e-3, ge=0, description="η, the size of the inner step")
        split: SplitRule = Field(ByProxy(), description="How B and U are found")
        mixing: Mixing = Field(Uniform(), description="λ, the weight of the image from B")
        pairs: RandomPairs | ContradictingPairs = Field(RandomPairs(), description="Which images are mixed")
        mixed_sets: Literal["both", "biased", "unbiased", "unmixed"] = Field(
            "both", description="B with U; B with B; U with U; or plain draws from all the data"
        )
        mixed_loss_reaches: Literal["backbone", "head"] = Field("backbone", description="The paper's is head")

    train_defaults: ClassVar = {"epochs": 2, "lr": 1e-3, "weight_decay": 1.0}
    row_wise = True
    step_cost = 3.5

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.in_unbiased = config.split.unbiased(run, config.gamma)
        self.biased = (~self.in_unbiased).nonzero().squeeze(1)
        self.unbiased = self.in_unbiased.nonzero().squeeze(1)
        if not len(self.biased):
            raise RunError("The split left no biased images: there are too few in each class for this gamma.")
        if isinstance(config.pairs, ContradictingPairs) and config.zeta:
            stage = ContrastiveEncoder.Config(temperature=config.pairs.temperature, q=config.pairs.q)
            self.embeddings = run.first_stage(ContrastiveEncoder, stage, epochs=config.pairs.epochs)["embeddings"]

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return isinstance(config.split, ByOracle)

    def batches(self) -> Iterator[Batch]:
        """A batch from B followed by one from U."""
        for rows, pairs in one_ahead(self._draw_step() for _ in range(self.run.steps_per_pass)):
            self.pairs = pairs
            yield self.run.batch(rows)

    def updates(self, batch: Batch) -> Iterator[Update]:
        config = self.config
        features = self.model.features(batch.inputs)
        weighted = self._weighted_loss(features, batch.labels)
        loss = weighted
        if config.zeta:
            inputs, first, second, mix_weight = self._mixed()
            reaches_backbone = config.mixed_loss_reaches == "backbone"
            with torch.set_grad_enabled(reaches_backbone):
                mixed_features = self.model.features(inputs)
            inner = weighted if reaches_backbone else self._weighted_loss(features.detach(), batch.labels)
            logits = after_inner_step(self.model.head, inner, config.inner_lr, mixed_features)
            mixed_loss = mixed_cross_entropy(logits, first, second, mix_weight)
            self.run.log("mixed_loss", mixed_loss)
            loss = weighted + config.zeta * mixed_loss  # Equation 5
        yield Update(loss, self.optimizer)

    def diagnostics(self) -> dict[str, Any]:
        return {"unbiased": self.in_unbiased}

    def _draw(self, rows: Tensor) -> Tensor:
        return self.run.sample(rows, min(self.run.train.batch_size, self.run.size))

    def _weighted_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(self.model.head(features), labels, reduction="none")
        on_biased, on_unbiased = losses.view(2, -1).mean(dim=1)
        return torch.lerp(on_biased, on_unbiased, self.config.gamma)

    def _draw_step(self) -> tuple[Tensor, Pairs | None]:
        rows = self.run.prefetch(torch.cat([self._draw(self.biased), self._draw(self.unbiased)]))
        pairs = self._draw_pairs() if self.config.zeta else None
        return rows, pairs

    def _draw_pairs(self) -> Pairs:
        run = self.run
        config = self.config
        if config.mixed_sets == "unmixed":
            drawn = run.rng.integers(run.size, size=min(run.train.batch_size, run.size))
            rows = run.prefetch(run.tensor(drawn))
            return Pairs(rows, None, rows, torch.ones_like(rows, dtype=run.dtype))
        first = self._draw(self.unbiased if config.mixed_sets == "unbiased" else self.biased)
        second = self._draw(self.biased if config.mixed_sets == "biased" else self.unbiased)
        labelled = first
        if isinstance(config.pairs, ContradictingPairs):
            second = self._partners(first, second)
            labelled = second
        weight = run.tensor(config.mixing.draw(run.rng, len(first)))
        return Pairs(run.prefetch(first), run.prefetch(second), labelled, weight)

    def _partners(self, rows: Tensor, pool: Tensor) -> Tensor:
        """Each row's SelecMix partner from the pool, or else the row of the pool that was drawn beside it."""
        run = self.run
        positive = run.rng.random() < 0.5
        index, found = contradicting_partners(
            self.embeddings[rows], run.labels[rows], self.embeddings[pool], run.labels[pool], run.classes, positive
        )
        return torch.where(found, pool[index], pool)

    def _mixed(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Fresh mixtures (equation 4): inputs, both labels, and the weight of the first."""
        assert self.pairs is not None
        run = self.run
        first, second, labelled, weight = self.pairs
        if second is None:
            return run.inputs(first), run.labels[first], run.labels[first], weight
        images = run.inputs(first)
        partners = run.inputs(second)
        mixed = mix(images, partners, weight)
        run.show(images, partners, mixed)
        return mixed, run.labels[labelled], run.labels[second], weight
