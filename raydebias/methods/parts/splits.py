"""Ways to split the training set into biased images B and unbiased images U."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.errors import RunError
from raydebias.methods.context import TrainContext
from raydebias.methods.parts.stages import ShortcutStage


def _least_confident(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """All but each class's most confident γ share, and at least one image of each class."""
    losses = F.cross_entropy(logits, labels, reduction="none")
    unbiased = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero().squeeze(1)
        count = max(1, round((1 - gamma) * len(rows)))
        worst_first = losses[rows].argsort(descending=True, stable=True)
        unbiased[rows[worst_first[:count]]] = True
    return unbiased


class ByConfidence(Settings):
    """B is each class's most confident γ share, under a short run of GCE."""

    kind: Literal["confidence"] = "confidence"
    epochs: int = Field(1, ge=1, le=10_000)

    def unbiased(self, run: TrainContext, gamma: float) -> Tensor:
        logits = run.first_stage(ShortcutStage, ShortcutStage.Config(q=0.7), epochs=self.epochs)["logits"]
        return _least_confident(logits, run.labels, gamma)


class ByProxy(Settings):
    """B is what the proxy gets right."""

    kind: Literal["proxy"] = "proxy"

    def unbiased(self, run: TrainContext, gamma: float) -> Tensor:
        conflicts = run.proxy_predictions != run.labels
        if 0 < conflicts.sum() < run.size:
            return conflicts
        return ByConfidence().unbiased(run, gamma)


class ByAccuracy(Settings):
    """The paper's split: B is what a network gets right once its training accuracy reaches γ."""

    kind: Literal["accuracy"] = "accuracy"
    check_every: int | None = Field(None, ge=1, description="Steps between checks, besides each epoch's end")
    max_epochs: int = Field(10, ge=1, le=10_000, description="Split here if γ has not been reached")

    def unbiased(self, run: TrainContext, gamma: float) -> Tensor:
        config = ShortcutStage.Config(stop_at=gamma, check_every=self.check_every)
        logits = run.first_stage(ShortcutStage, config, epochs=self.max_epochs)["logits"]
        wrong = logits.argmax(dim=1) != run.labels
        if 0 < wrong.sum() < run.size:
            return wrong
        return _least_confident(logits, run.labels, gamma)


class ByOracle(Settings):
    """An ablation that reads bias labels: U is the true conflicts."""

    kind: Literal["oracle"] = "oracle"

    def unbiased(self, run: TrainContext, gamma: float) -> Tensor:
        assert run.conflicting is not None
        if not run.conflicting.any():
            raise RunError("The oracle split is empty: no training image contradicts the shortcut.")
        return run.conflicting


class AtRandom(Settings):
    """An ablation: B is a random γ share."""

    kind: Literal["random"] = "random"

    def unbiased(self, run: TrainContext, gamma: float) -> Tensor:
        biased = round(gamma * run.size)
        biased = min(max(biased, 1), run.size - 1)  # Neither set may be empty.
        return run.tensor(run.rng.permutation(run.size) >= biased)


SplitRule = ByProxy | ByConfidence | ByAccuracy | ByOracle | AtRandom
