"""Which images a run trains on, and which ones score it."""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from raydebias.config.sections import Objective, ProxySpec
from raydebias.errors import RunError
from raydebias.maths import calibration
from raydebias.maths.linear import class_weights
from raydebias.methods.base import Method
from raydebias.selection.folds import scoring_folds
from raydebias.selection.gce import GceProxy
from raydebias.selection.objectives import validate
from raydebias.selection.ridge import RidgeProxies
from raydebias.training.factory import MethodFactory

Scores = tuple[float, dict[str, float]]


class Validation:
    """A model trains without each `held` fold of the pooled images, and then perhaps one on them all."""

    def __init__(
        self,
        factory: MethodFactory,
        proxy: GceProxy | RidgeProxies,
        spec: ProxySpec,
        kind: Literal["trial", "final"] = "trial",
        seed: int = 0,
    ) -> None:
        self.factory, self.proxy, self.spec = factory, proxy, spec
        labels = factory.train.labels
        self.guesses = proxy.for_methods(labels)
        hard = self.guesses != labels
        in_train = torch.arange(len(labels), device=labels.device) < factory.dataset.info["sizes"]["train"]
        wanted = scoring_folds(spec, int(hard[in_train].sum()), int(hard[~in_train].sum()), proxy.evidence)
        self.in_folds = wanted > 0
        if self.in_folds:
            self.folds = proxy.folds.to(labels.device)
            count = int(self.folds.max()) + 1
            # By its seed, a final run is scored on other images than those that picked its trial.
            self.held = sorted({(seed + step) % count for step in range(wanted)})
            self.refits = wanted >= count or kind == "final"
        else:
            self.folds = in_train.long()
            self.held, self.refits = [0], False
        self.rows = torch.isin(self.folds, self.folds.new_tensor(self.held))
        self.scored = factory.train.where(self.rows)
        self.suspects = proxy.suspects.to(labels.device)
        self.hard = hard[self.rows]

    def training_sets(self, method: type[Method]) -> list[tuple[MethodFactory, Tensor]]:
        """What to train a model on, each with the proxy's predictions. The last model is the one that ships."""
        kept = ~(self.suspects & (isinstance(self.proxy, GceProxy) and method.finds_conflicts))
        sets = [kept & (self.folds != fold) for fold in self.held] + [kept] * self.refits
        return [(self.factory.subset(rows), self.guesses[rows]) for rows in sets]

    def held_out(self, methods: Sequence[Method]) -> Tensor:
        """Logits for the scored images, each from the model that did not train on it."""
        folds = self.folds[self.rows]
        logits = torch.empty(len(folds), len(self.factory.dataset.classes), device=folds.device)
        for fold, method in zip(self.held, methods, strict=False):
            logits[folds == fold] = method.run.predict(method.model, self.scored.where(folds == fold)).float()
        if not logits.isfinite().all():
            raise RunError("The model's outputs became nan. Try a lower train.lr.")
        return logits

    def score(self, logits: Tensor, objective: Objective) -> Scores:
        return validate(
            logits, self.scored, self.hard, objective, functools.partial(self.proxy.blind_score, rows=self.rows)
        )

    def temperature(self, logits: Tensor) -> float:
        """Where there is a shortcut, the images that contradict it count as much as the rest."""
        kept = ~self.suspects[self.rows]
        weights = torch.lerp(
            kept / kept.sum().clamp(min=1), class_weights(self.hard.long(), kept, 2), self.proxy.evidence
        )
        return calibration.temperature(logits, self.scored.labels, weights)
