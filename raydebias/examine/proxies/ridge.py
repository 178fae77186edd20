"""A proxy for a pretrained backbone: ridge probes at several depths, and which of them to trust."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ResolvedProxy
from raydebias.examine.folds import assign_folds
from raydebias.examine.proxies.base import Doubts, Findings, Proxy, ProxyInputs, counts
from raydebias.images.dataset import Dataset
from raydebias.maths import linear
from raydebias.maths.evidence import mislabelled_below
from raydebias.maths.linear import judging_weights
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.store.findings import CANNOT_TELL, FOUND, NONE, FindingsSummary, Probe, Reason, Shortcut
from raydebias.training.bank import (
    Bank,
    bank_for,
    is_large,
    on_features,
    out_of_fold,
    outside_folds,
    plain_heads,
    train_bank,
)
from raydebias.training.factory import MethodFactory

# In units of the mean variance. The heavy one leaves only a view's strongest directions.
PENALTIES = {"light": 1.0, "heavy": 1000.0}
# Heavy, so that the judge learns what many images share and no single one.
PENALTY = 1e-3
# The share of a probe's errors on which some head must prefer the label. Difficult images give a half.
LEARNABLE = 0.7
# Gains, in standard errors.
CONFIRMING = 2  # It confirms what the first layer shows.
DOUBTFUL = 3  # It raises a doubt.
DECISIVE = 4  # It stands alone.
# On large data, a gain of a few points passes any test, and a head can buy it by leaning on the shortcut more.
LEAST_GAIN = 0.1
# The share of a probe's errors that an earlier, more accurate one may get right. Past it, they are no conflicts.
OUTDONE = 0.6
# A probe this accurate, and this sure of this many errors, follows a cue that those images contradict.
ACCURATE = 0.9
SURE = 0.6
FEWEST_ERRORS = 10
# With fewer images, a shortcut that 5% contradict would leave too few conflicts to see.
FEWEST_IMAGES = 200


@dataclass(frozen=True)
class Assessment:
    """Of one probe, out of fold. Accuracies are class-balanced."""

    accuracy: float
    errors: int
    learnable: float
    gain: float  # On its errors, of the head that does best on both sides, over the best ERM head.
    z: float  # That gain in standard errors, or 0 where it costs more on the rest.
    sureness: float = 0  # Its median margin on its errors, over that on the rest.
    outdone: bool = False  # An earlier layer does better, so this one may hold the true cue.

    @property
    def trusted(self) -> bool:
        above_chance = (self.learnable - 0.5) * 2 * math.sqrt(self.errors)  # In standard errors.
        return self.learnable > LEARNABLE and above_chance > CONFIRMING and not self.outdone

    @property
    def contradicted(self) -> bool:
        """Difficult images lie near a probe's boundary, and conflicts as far from it as any others."""
        return self.trusted and self.accuracy >= ACCURATE and self.errors >= FEWEST_ERRORS and self.sureness >= SURE


@dataclass(frozen=True)
class Guesses:
    """Out of fold, with a row for each probe."""

    classes: Tensor
    margins: Tensor  # The label's score less the best other class's.
    depths: Tensor  # Each probe's view, counted from the pixels.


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
        guesses = Guesses(
            classes=torch.stack([probe.predictions for probe in probes]),
            margins=torch.stack([probe.margins for probe in probes]),
            depths=torch.arange(len(probes), device=labels.device) // len(PENALTIES),
        )
        bank = train_bank(factory, folds, kept, guesses.classes, bank_for(len(labels), classes))
        assessed = assess(bank, guesses, labels, kept, classes)

        large = is_large(len(labels), classes)
        has_early_layers = len(probes) > len(PENALTIES)
        shallow = has_early_layers and tells_class(assessed[0].accuracy, labels, classes)
        subjects = any(NUISANCES[name].changes_pictures for name in inputs.model.ignores)
        shortcut = judge_shortcut(shallow, assessed, len(labels), large, subjects)
        best = best_probe(assessed)
        if large:
            best = nearest_to_shortcut(assessed, best)
        has_evidence = assessed[best].errors > 0 and (shortcut == FOUND or not inputs.spec.guard)
        conflicts = (guesses.classes[best] != labels) & kept
        summary = FindingsSummary(
            proxy_says=shortcut,
            reason=reason_for(shortcut, assessed[best]),
            evidence=float(has_evidence),
            balance=0.5,
            probes=list(map(_describe, probes, assessed)),
            best=best,
            scoring=scoring_probes(assessed, best, large),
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
    def cost(cls, spec: ResolvedProxy, images: int, classes: int) -> float:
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


def _describe(probe: _FittedProbe, assessment: Assessment) -> Probe:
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


def assess(bank: Bank, guesses: Guesses, labels: Tensor, kept: Tensor, classes: int) -> list[Assessment]:
    errors = (guesses.classes != labels) & kept
    weights = judging_weights(labels, kept, classes).double()
    accuracies = 1 - errors.double() @ weights
    correct, preferred = _answers(bank, guesses.classes, labels, errors)
    plain = correct[[head for head, candidate in enumerate(bank.candidates) if candidate.probe is None]]
    erm = plain[(plain @ weights).argmax()]
    error_weights, rest_weights = side_weights(errors, labels, kept, classes)
    assessed = []
    for probe, (on_errors, on_rest) in enumerate(zip(error_weights, rest_weights, strict=True)):
        count = int(errors[probe].sum())
        # A head that merely says the opposite of the probe would be right on all its errors.
        sound = correct @ on_rest >= LEARNABLE * (erm @ on_rest)
        changes = correct[sound] - erm
        net, head = (changes @ (on_errors + on_rest)).max(dim=0)
        gains = changes[head] * on_errors
        z = float(gains.sum() / gains.norm().clamp(min=1e-12)) if net > 0 else 0.0
        better = (guesses.depths < guesses.depths[probe]) & (accuracies > accuracies[probe])
        assessed.append(
            Assessment(
                accuracy=float(accuracies[probe]),
                errors=count,
                learnable=int(preferred[sound, probe].max()) / max(count, 1),
                gain=float(gains.sum()),
                z=z,
                sureness=sureness(guesses.margins[probe, kept]),
                outdone=is_outdone(errors[probe], errors[better]),
            )
        )
    return assessed


def _answers(bank: Bank, guesses: Tensor, labels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """For each head: which images it gets right, and on how many of each probe's errors it prefers the label."""
    correct = []
    preferred = []
    for logits in bank.each_held_out():
        correct.append(logits.argmax(dim=1) == labels)
        prefers_label = logits.gather(1, labels[:, None]) > logits.gather(1, guesses.T)
        preferred.append((prefers_label.T & errors).sum(dim=1))
    return torch.stack(correct).double(), torch.stack(preferred)


def sureness(margins: Tensor) -> float:
    wrong = margins[margins < 0]
    right = margins[margins > 0]
    if not len(wrong) or not len(right):
        return 0.0
    return float(-wrong.median() / right.median())


def is_outdone(errors: Tensor, others: Tensor) -> bool:
    """Whether one of `others`, which has a row of errors for each probe, gets most of these errors right."""
    mended = (errors & ~others).sum(dim=1)
    return bool((mended > OUTDONE * errors.sum()).any())


def best_probe(assessed: list[Assessment]) -> int:
    """The trusted one with the clearest gain. Where no head gains, the most accurate one shows users most."""

    def rank(probe: int) -> tuple[bool, bool, float, float]:
        each = assessed[probe]
        tie_break = each.learnable if each.z > 0 else each.accuracy
        return not each.outdone, each.trusted, each.z, tie_break

    return max(range(len(assessed)), key=rank)


def nearest_to_shortcut(assessed: list[Assessment], otherwise: int) -> int:
    """The most accurate probe with a confirmed gain. On large data, z mostly measures how many errors a probe makes."""
    confirmed = [probe for probe, each in enumerate(assessed) if each.trusted and each.z >= CONFIRMING]
    return max(confirmed, key=lambda probe: assessed[probe].accuracy, default=otherwise)


def scoring_probes(assessed: list[Assessment], best: int, large: bool) -> list[int]:
    """Weak probes' errors favour ERM. They steady the score of small data, and large data does without them."""
    trusted = [probe for probe, each in enumerate(assessed) if each.trusted]
    if large or not trusted:
        return [best]
    return trusted


def tells_class(accuracy: float, labels: Tensor, classes: int) -> bool:
    """Whether a class-balanced accuracy lies nearer to 1 than to chance."""
    weights = judging_weights(labels, labels >= 0, classes)
    chance = float(torch.bincount(labels, weights).max())
    return accuracy > (1 + chance) / 2


def judge_shortcut(
    shallow: bool, assessed: list[Assessment], images: int, large: bool = False, subjects: bool = False
) -> Shortcut:
    """`shallow` says that the first layer's colours and textures tell the class.

    Where the pictures are `subjects` alone, those may well be the real cue, and so confirm nothing.
    """
    confirms = shallow and not subjects
    trusted = [each for each in assessed if each.trusted]
    gaining = [each for each in trusted if each.gain >= LEAST_GAIN or not large]
    needed = CONFIRMING if confirms else DECISIVE
    if any(each.z >= needed for each in gaining):
        return FOUND
    if confirms and any(each.contradicted for each in assessed):
        return FOUND
    if shallow or any(each.z >= DOUBTFUL for each in trusted) or images < FEWEST_IMAGES:
        return CANNOT_TELL
    return NONE


def reason_for(shortcut: Shortcut, best: Assessment) -> Reason:
    if shortcut == FOUND:
        return "clear gain" if round(100 * best.gain) > 0 else "sure errors"
    if shortcut == NONE:
        return "no gain"
    return "small gain" if best.trusted else "too few conflicts"


def side_weights(errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> Tensor:
    """As (2, probe, image): class-balanced weights that sum to 1 over a probe's errors, and over the rest."""
    weights = torch.stack([errors, ~errors]) * judging_weights(labels, kept, classes).double()
    return weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-12)


def worst_side_accuracy(correct: Tensor, errors: Tensor, labels: Tensor, kept: Tensor, classes: int) -> float:
    """The lower of the accuracies on a probe's errors and on the rest, averaged over the probes.

    A probe with fewer errors is nearer to the shortcut, so it counts for more.
    """
    lower = (side_weights(errors, labels, kept, classes) @ correct.double()).amin(dim=0)
    error_rates = errors.double() @ judging_weights(labels, kept, classes).double()
    closeness = (error_rates + 1e-3).rsqrt()
    return float(lower @ closeness / closeness.sum())
