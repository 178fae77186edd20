"""Which images a run trains on, and the scores that steer a search. None reads a test image."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raydebias.config.sections import GROUP_OBJECTIVES, Objective, ResolvedProxy
from raydebias.errors import RunError
from raydebias.examine.folds import scoring_folds
from raydebias.examine.proxies.base import Proxy
from raydebias.images.dataset import Split
from raydebias.maths import calibration
from raydebias.maths.linear import class_weights, judging_weights, share
from raydebias.maths.scorecard import score
from raydebias.methods.base import Method
from raydebias.selection.recommendation import TARGET_SHARE
from raydebias.training.factory import MethodFactory

OUTPUTS_DIVERGED = "The model's outputs became nan. Try a lower train.lr."


class TrainingSet(NamedTuple):
    factory: MethodFactory
    guesses: Tensor  # The proxy's, for its images.


class Validation:
    """A model trains without each `held` fold of the pooled images, and then perhaps one on them all."""

    def __init__(
        self, factory: MethodFactory, proxy: Proxy, spec: ResolvedProxy, final: bool = False, seed: int = 0
    ) -> None:
        self.factory = factory
        self.proxy = proxy
        self.spec = spec
        self.findings = proxy.findings
        labels = factory.train.labels
        summary = self.findings.summary
        wanted = scoring_folds(spec, summary.train_conflicts, summary.val_conflicts, summary.evidence)
        self.in_folds = wanted > 0
        if self.in_folds:
            self.folds = self.findings.folds
            count = int(self.folds.max()) + 1
            # By its seed, a final run is scored on other images than those that its trial won on.
            self.held = sorted({(seed + step) % count for step in range(wanted)})
            self.refits = final or wanted >= count
        else:
            in_train = torch.arange(len(labels), device=labels.device) < factory.dataset.train_size
            self.folds = in_train.long()  # The validation split is fold 0.
            self.held = [0]
            self.refits = False
        self.rows = torch.isin(self.folds, self.folds.new_tensor(self.held))
        self.scored = factory.train.where(self.rows)
        self.conflicts = self.findings.conflicts(labels)[self.rows]
        self.target = factory.dataset.target.to(labels.device)

    @property
    def nothing_is_left(self) -> bool:
        """Of a shortcut, once nuisances are ignored. The proxy's errors are then difficult images, and no conflicts."""
        return bool(self.factory.model.ignores) and not self.findings.summary.evidence

    def training_sets(self, method: type[Method], probe: int = 1) -> list[TrainingSet]:
        """What to train each model on. The last model is the one that ships."""
        kept = torch.ones_like(self.rows)
        if self.proxy.hides_suspects and method.finds_conflicts:
            kept = ~self.findings.suspects
        masks = [kept & (self.folds != fold) for fold in self.held]
        if self.refits:
            masks.append(kept)
        labels = self.factory.train.labels
        guesses = self.findings.guesses(labels, probe)
        if self.nothing_is_left:
            guesses = labels
        return [TrainingSet(self.factory.subset(mask), guesses[mask]) for mask in masks]

    def held_out(self, methods: Sequence[Method]) -> Tensor:
        """Logits for the scored images, each from the model that did not train on it."""
        logits = self.out_of_fold([functools.partial(method.run.predict, method.model) for method in methods])
        if not logits.isfinite().all():
            raise RunError(OUTPUTS_DIVERGED)
        return logits

    def out_of_fold(self, predictors: Sequence[Callable[[Split], Tensor]]) -> Tensor:
        """From a predictor for each training set. Their logits may have a leading axis of trials."""
        folds = self.folds[self.rows]
        masks = [folds == fold for fold in self.held]
        parts = [predict(self.scored.where(mask)).float() for predict, mask in zip(predictors, masks, strict=False)]
        places = torch.cat([mask.nonzero()[:, 0] for mask in masks])
        return torch.cat(parts, dim=-2).index_select(-2, places.argsort())

    def score(self, logits: Tensor, objective: Objective, part: Tensor | None = None) -> float:
        """On the scored images, or on the `part` of them that a mask gives."""
        scored = self.scored
        rows = self.rows
        if part is not None:
            logits = logits[part]
            scored = scored.where(part)
            rows = rows.masked_scatter(rows, part)
        correct = logits.argmax(dim=1) == scored.labels
        if objective in GROUP_OBJECTIVES:
            assert scored.bias is not None
            return group_score(correct, scored.labels, scored.bias, objective)
        if objective == "target":
            return target_score(correct, scored.labels, self.target[rows], logits.shape[1])
        if objective == "blind":
            return self.proxy.blind_score(correct, scored.labels, rows, logits.shape[1])
        return int(correct.sum()) / len(correct)

    def accuracies(self, logits: Tensor) -> dict[str, float]:
        """By their names in TensorBoard, where `hard` is the conflicts and `easy` the rest."""
        correct = logits.argmax(dim=1) == self.scored.labels
        shares = {
            "validation/accuracy": share(correct),
            "validation/hard_accuracy": share(correct[self.conflicts]),
            "validation/easy_accuracy": share(correct[~self.conflicts]),
        }
        return {name: value for name, value in shares.items() if value is not None}

    def temperature(self, logits: Tensor) -> float:
        """Where there is a shortcut, the conflicts count as much as the rest."""
        kept = ~self.findings.suspects[self.rows]
        equal = kept / kept.sum().clamp(min=1)
        balanced = class_weights(self.conflicts.long(), kept, 2)
        weights = torch.lerp(equal, balanced, self.findings.summary.evidence)
        return calibration.temperature(logits, self.scored.labels, weights)


def group_score(correct: Tensor, labels: Tensor, bias: Tensor, objective: str) -> float:
    """The lowest, or the mean, accuracy over the groups of class and bias value."""
    card = score(correct.cpu(), labels.cpu(), bias.cpu()).with_bias
    return card.worst.accuracy if objective == "worst_group" else card.group_mean


def target_score(correct: Tensor, labels: Tensor, target: Tensor, classes: int) -> float:
    """Accuracy on the `target` images. They are few and models often tie on them, so the others count a little."""
    on_all = float(judging_weights(labels, labels >= 0, classes).double() @ correct.double())
    if not target.any():
        return on_all
    return TARGET_SHARE * float(correct[target].double().mean()) + (1 - TARGET_SHARE) * on_all
