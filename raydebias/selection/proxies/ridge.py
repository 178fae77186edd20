"""A proxy for a pretrained backbone: ridge probes at several depths, since no one depth takes every shortcut."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from raydebias.data.dataset import Dataset
from raydebias.maths import linear
from raydebias.maths.screening import mislabelled_below
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.selection.findings import Findings, counts
from raydebias.selection.folds import assign_folds
from raydebias.selection.objectives import worst_side_accuracy
from raydebias.selection.proxies import trust
from raydebias.selection.proxies.base import Doubts, Proxy, ProxyInputs
from raydebias.store.findings import FOUND, FindingsSummary, Probe
from raydebias.training.bank import bank_for, is_large, on_features, out_of_fold, outside_folds, plain_heads, train_bank
from raydebias.training.factory import MethodFactory

# In units of the mean variance. The heavy one leaves only a view's strongest directions.
PENALTIES = {"light": 1.0, "heavy": 1000.0}
# Heavy, so that the judge learns what many images share and no single one.
PENALTY = 1e-3


class _FittedProbe(NamedTuple):
    layer: str
    penalty: str
    predictions: Tensor  # Out of fold.
    margins: Tensor  # The label's score less the best other class's.
    coefficients: Tensor  # Refitted on all rows.


class RidgeProxy(Proxy):
    """Suspects train no probe or head, and count in no blind score."""

    reads_features = True
    fixed_settings = {"screen_labels": True}  # noqa: RUF012

    @classmethod
    def fit(cls, inputs: ProxyInputs) -> Self:
        factory = on_features(inputs.dataset, inputs.model, inputs.dist)
        dataset = factory.dataset
        labels = factory.train.labels
        classes = dataset.classes
        folds = assign_folds(labels, dataset.units, inputs.spec.cv_folds, inputs.spec.seed)
        judge = LabelJudge.fit(factory.train.inputs.to(labels.device), labels, folds, classes)
        suspects = judge.suspects & ~dataset.checked.to(labels.device)
        kept = ~suspects

        probes = _fit_probes(factory, folds, kept)
        guesses = trust.Guesses(
            classes=torch.stack([probe.predictions for probe in probes]),
            margins=torch.stack([probe.margins for probe in probes]),
            depths=torch.arange(len(probes), device=labels.device) // len(PENALTIES),
        )
        bank = train_bank(factory, folds, kept, guesses.classes, bank_for(len(labels), classes))
        assessed = trust.assess(bank, guesses, labels, kept, classes)

        large = is_large(len(labels), classes)
        has_early_layers = len(probes) > len(PENALTIES)
        shallow = has_early_layers and trust.tells_class(assessed[0].accuracy, labels, classes)
        subjects = any(NUISANCES[name].changes_pictures for name in inputs.model.ignores)
        shortcut = trust.judge(shallow, assessed, len(labels), large, subjects)
        best = trust.best_probe(assessed)
        if large:
            best = trust.nearest_to_shortcut(assessed, best)
        has_evidence = assessed[best].errors > 0 and (shortcut == FOUND or not inputs.spec.guard)
        conflicts = (guesses.classes[best] != labels) & kept
        summary = FindingsSummary(
            proxy_says=shortcut,
            reason=trust.reason_for(shortcut, assessed[best]),
            evidence=float(has_evidence),
            balance=0.5,
            probes=list(map(_describe, probes, assessed)),
            best=best,
            scoring=trust.scoring_probes(assessed, best, large),
            gain=assessed[best].gain,
            shallow_accuracy=assessed[0].accuracy if has_early_layers else None,
            shallow=shallow,
            **counts(conflicts, suspects, dataset.train_size),
        )
        second_opinions = judge.held_out.argmax(dim=1)
        findings = Findings(summary, folds, suspects, guesses.classes, guesses.margins.abs(), second_opinions)
        return cls(findings, {"coefficients": probes[best].coefficients})

    def predict_test(self, inputs: ProxyInputs, test: Dataset) -> Tensor:
        summary = self.findings.summary
        view = test.of_features.views[str(summary.probes[summary.best].layer)]
        return linear.apply(view, self.weights["coefficients"].cpu()).argmax(dim=1)

    def doubt_test(self, inputs: ProxyInputs, test: Dataset) -> Doubts:
        """The judge has seen their like too, or an unbiased test set's conflicts would look wrong."""
        dataset = inputs.dataset.of_features
        labels = torch.cat([dataset.labels, test.labels])
        features = torch.cat([dataset.inputs, test.of_features.inputs])
        units = np.concatenate([dataset.units, test.units])
        folds = assign_folds(labels, units, inputs.spec.cv_folds, inputs.spec.seed)
        judge = LabelJudge.fit(features, labels, folds, dataset.classes)
        first = self.findings.summary.images
        return Doubts(judge.suspects[first:], judge.held_out[first:].argmax(dim=1))

    def blind_score(self, correct: Tensor, labels: Tensor, rows: Tensor, classes: int) -> float:
        findings = self.findings
        kept = ~findings.suspects[rows]
        errors = findings.predictions[findings.summary.scoring][:, rows] != labels
        if findings.summary.evidence and (errors & kept).any():
            return worst_side_accuracy(correct, errors, labels, kept, classes)
        return float(linear.judging_weights(labels, kept, classes).double() @ correct.double())

    @classmethod
    def cost(cls, images: int, classes: int) -> float:
        return bank_for(images, classes).cost(images, classes)


def _fit_probes(factory: MethodFactory, folds: Tensor, kept: Tensor) -> list[_FittedProbe]:
    """From the first layer to the last, each with every penalty."""
    dataset = factory.dataset
    labels = factory.train.labels
    classes = dataset.classes
    weights = linear.judging_weights(labels, outside_folds(folds) & kept[:, None], classes)
    probes = []
    for layer, stored in dataset.views.items():
        view = stored.to(labels.device)
        by_fold = [linear.ridge(view, labels, column, classes, list(PENALTIES.values())) for column in weights.T]
        for penalty, coefficients in zip(PENALTIES, torch.stack(by_fold, dim=1), strict=True):
            scores = out_of_fold(view, coefficients, folds)
            own = scores.gather(1, labels[:, None]).squeeze(1)
            best_other = scores.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
            probes.append(_FittedProbe(layer, penalty, scores.argmax(dim=1), own - best_other, coefficients[-1]))
    return probes


def _describe(probe: _FittedProbe, assessment: trust.Assessment) -> Probe:
    figures = dataclasses.asdict(assessment)
    return Probe(name=f"{probe.layer}, {probe.penalty}", layer=probe.layer, trusted=assessment.trusted, **figures)


@dataclass(frozen=True)
class LabelJudge:
    """A class-balanced linear head's logits, out of fold, and the labels that it takes to be wrong."""

    held_out: Tensor
    suspects: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, folds: Tensor, classes: int) -> "LabelJudge":
        weights = linear.judging_weights(labels, outside_folds(folds), classes)
        logits = out_of_fold(features, plain_heads(features, labels, weights, classes, PENALTY), folds)
        behind = logits - logits.amax(dim=1, keepdim=True)
        own = behind.gather(1, labels[:, None]).squeeze(1)
        # Images that it gets right show, under their other labels, what a wrong label looks like.
        of_right_ones = behind[own == 0]
        relabelled = of_right_ones[of_right_ones < 0]
        bound = mislabelled_below(own[own < 0].cpu(), relabelled.cpu(), may_be_all=True)
        doubted = own < min(bound, 0)
        # Never most of a class: then the judge has not learnt that class.
        shares = torch.bincount(labels, doubted.double()) / torch.bincount(labels).clamp(min=1)
        return cls(logits, doubted & (shares < 0.5)[labels])
