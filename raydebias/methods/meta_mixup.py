from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from raydebias.config.sections import Settings
from raydebias.errors import RunError
from raydebias.images.batches import Batch, DrawnBatch
from raydebias.maths.bilevel import after_inner_step
from raydebias.maths.losses import cross_entropies, mixed_cross_entropy
from raydebias.maths.pairing import contradicting_partners, pools_at_once
from raydebias.methods.base import Update
from raydebias.methods.context import Tensors, TrainContext
from raydebias.methods.parts.mixing import Mixing, Uniform
from raydebias.methods.parts.splits import ByOracle, ByProxy, SplitRule
from raydebias.methods.parts.stages import ContrastiveEncoder
from raydebias.methods.stackable import Stackable
from raydebias.models.backbones import MLP_LINEAR_PART


class RandomPairs(Settings):
    """The paper's: any image of B with any of U, and their labels mixed too."""

    kind: Literal["random"] = "random"


class ContradictingPairs(Settings):
    """Each image of B with its SelecMix partner from U, under the partner's label."""

    kind: Literal["contradicting"] = "contradicting"
    temperature: float = Field(0.2, ge=0.001, description="τ of the auxiliary model's contrastive loss")
    q: float = Field(0.7, ge=0, le=1, description="How strongly GSC favours easy pairs")
    epochs: int = Field(1, ge=1, le=10_000, description="Of the auxiliary model")


class MetaMixup(Stackable):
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

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.in_unbiased = config.split.unbiased(run, config.gamma)
        self.biased = (~self.in_unbiased).nonzero().squeeze(1)
        self.unbiased = self.in_unbiased.nonzero().squeeze(1)
        if not len(self.biased):
            raise RunError("The split left no biased images: there are too few in each class for this gamma.")
        # The MLP's first layer is most of its work, and can be spared for mixtures of the step's own images.
        is_usual = config.mixed_sets == "both" and config.mixed_loss_reaches == "backbone"
        self.mixes_own_rows = bool(config.zeta) and is_usual and run.model.backbone == "mlp"
        if isinstance(config.pairs, ContradictingPairs) and config.zeta:
            stage = ContrastiveEncoder.Config(temperature=config.pairs.temperature, q=config.pairs.q)
            self.embeddings = run.first_stage(ContrastiveEncoder, stage, epochs=config.pairs.epochs)["embeddings"]

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return isinstance(config.split, ByOracle)

    @classmethod
    def structure(cls, config: Config) -> Hashable:
        return bool(config.zeta), config.mixed_sets, config.mixed_loss_reaches, config.pairs.kind

    def draw(self) -> Tensors:
        """A step's rows are a batch from B followed by one from U."""
        run = self.run
        config = self.config
        rng = run.own_rng()
        from_biased = self._sample(self.biased, rng)
        from_unbiased = self._sample(self.unbiased, rng)
        rows = torch.cat([from_biased, from_unbiased], dim=1)
        drawn = {"rows": rows.flatten(), "gamma": run.each_step(config.gamma)}
        if not config.zeta:
            return drawn
        if self.mixes_own_rows:
            drawn |= self._pair(from_biased, from_unbiased, rng)
        else:
            drawn |= self._fresh_pairs(rng)
        return drawn | {"zeta": run.each_step(config.zeta), "inner_lr": run.each_step(config.inner_lr)}

    def updates(self, batch: Batch) -> Iterator[Update]:
        assert isinstance(batch, DrawnBatch)
        drawn = batch.drawn
        if self.mixes_own_rows:
            features, mixed_features = self._mixed_after_first_layer(batch)
        else:
            features = self.model.features(batch.inputs)
        weighted = self._weighted_loss(features, batch)
        loss = weighted
        if self.config.zeta:
            reaches_backbone = self.config.mixed_loss_reaches == "backbone"
            if not self.mixes_own_rows:
                with torch.set_grad_enabled(reaches_backbone):
                    mixed_features = self.model.features(self._mixed(drawn))
            inner = weighted if reaches_backbone else self._weighted_loss(features.detach(), batch)
            logits = after_inner_step(self.model.head, inner, drawn["inner_lr"], mixed_features)
            mixed_loss = mixed_cross_entropy(logits, drawn["first_labels"], drawn["second_labels"], drawn["weight"])
            self.run.log("mixed_loss", mixed_loss)
            loss = weighted + drawn["zeta"][..., 0] * mixed_loss  # Equation 5
        yield Update(loss, self.optimizer)

    def diagnostics(self) -> dict[str, Any]:
        return {"unbiased": self.in_unbiased}

    def _sample(self, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """As (step, row), with replacement."""
        run = self.run
        shape = (run.steps_per_pass, min(run.train.batch_size, run.size))
        return rows[run.tensor(rng.integers(len(rows), size=shape))]

    def _weighted_loss(self, features: Tensor, batch: DrawnBatch) -> Tensor:
        losses = cross_entropies(self.model.head(features), batch.labels)
        on_biased, on_unbiased = losses.unflatten(-1, (2, -1)).mean(dim=-1).unbind(dim=-1)
        return torch.lerp(on_biased, on_unbiased, batch.drawn["gamma"][..., 0])

    def _fresh_pairs(self, rng: np.random.Generator) -> Tensors:
        run = self.run
        sets = self.config.mixed_sets
        if sets == "unmixed":
            rows = self._sample(torch.arange(run.size, device=run.dist.device), rng).flatten()
            labels = run.labels[rows]
            weight = torch.ones_like(rows, dtype=run.dtype)
            return {"first_rows": rows, "first_labels": labels, "second_labels": labels, "weight": weight}
        first = self._sample(self.unbiased if sets == "unbiased" else self.biased, rng)
        second = self._sample(self.biased if sets == "biased" else self.unbiased, rng)
        return self._pair(first, second, rng)

    def _pair(self, first: Tensor, pools: Tensor, rng: np.random.Generator) -> Tensors:
        """Which images are mixed, the labels that stand for them, and λ, the weight of the first."""
        run = self.run
        paired = {}
        second = pools
        labelled = first
        if isinstance(self.config.pairs, ContradictingPairs):
            count = pools_at_once(first.shape[1])
            steps = zip(first.split(count), pools.split(count), strict=True)
            places = torch.cat([self._partners(rows, pool, rng) for rows, pool in steps])
            paired["places"] = places.flatten()
            second = pools.gather(1, places)
            labelled = second
        return paired | {
            "first_rows": first.flatten(),
            "second_rows": second.flatten(),
            "first_labels": run.labels[labelled.flatten()],
            "second_labels": run.labels[second.flatten()],
            "weight": run.tensor(self.config.mixing.draw(rng, first.numel())),
        }

    def _partners(self, rows: Tensor, pools: Tensor, rng: np.random.Generator) -> Tensor:
        """For some steps: the place in its pool of each row's SelecMix partner, or else the row's own place."""
        run = self.run
        positive = run.tensor(rng.random(len(rows)) < 0.5)
        places, found = contradicting_partners(
            self.embeddings[rows], run.labels[rows], self.embeddings[pools], run.labels[pools], run.classes, positive
        )
        # A pool may hold a row twice, and rounding must not decide which of its two augmented copies is mixed.
        ordered, order = pools.sort(stable=True)
        places = order.gather(1, torch.searchsorted(ordered, pools.gather(1, places)))
        return torch.where(found, places, torch.arange(rows.shape[1], device=rows.device))

    def _mixed(self, drawn: Tensors) -> Tensor:
        """Equation 4."""
        run = self.run
        images = run.inputs(drawn["first_rows"])
        if "second_rows" not in drawn:
            return images
        return run.mixed(images, run.inputs(drawn["second_rows"]), drawn["weight"])

    def _mixed_after_first_layer(self, batch: DrawnBatch) -> tuple[Tensor, Tensor]:
        """The features of the batch and of its mixtures. Mixing a linear layer's outputs mixes the images."""
        model = self.model
        drawn = batch.drawn
        if self.run.shown is None:
            self._mixed(drawn)  # For TensorBoard's picture.
        assert isinstance(model.encoder, nn.Sequential)
        linear = model.encoder[:MLP_LINEAR_PART]
        rest = model.encoder[MLP_LINEAR_PART:]
        outputs = model.executor(linear, batch.inputs)
        first, second = outputs.mT.chunk(2, dim=-1)
        if "places" in drawn:
            second = second.gather(-1, drawn["places"][..., None, :].expand_as(second))
        mixed = torch.lerp(second, first, drawn["weight"][..., None, :]).mT
        return model.executor(rest, outputs), model.executor(rest, mixed)
