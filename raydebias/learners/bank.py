"""Chooses among the bank's heads out of fold: for the `heads` method's model, or as a start for fine-tuning."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.config.sections import GROUP_OBJECTIVES, Objective, ResolvedModel, ResolvedProxy
from raydebias.learners.base import EpochResult, Learner, Obstacle, Task, Trained
from raydebias.models.classifier import Classifier
from raydebias.selection.validation import Validation
from raydebias.training.bank import Bank, BankConfig, bank_for, out_of_fold, outside_folds, train_bank
from raydebias.training.factory import MethodFactory

ALL_FOLDS = -1  # As a fold's number: the refit, with none held out.


@dataclass(frozen=True)
class ScoredBank:
    bank: Bank
    names: list[str]  # Of the probes.
    allowed: list[int]  # The heads that may be chosen.
    scores: Tensor  # (head, fold): on the images outside each fold, and last on them all.

    def best(self, count: int, fold: int = ALL_FOLDS) -> list[int]:
        """The best heads, chosen without a fold's images."""
        scores = self.scores[:, fold].tolist()
        return sorted(self.allowed, key=lambda head: -scores[head])[:count]

    def averaged(self, count: int, fold: int = ALL_FOLDS) -> Tensor:
        """One head, which a fold's images neither trained nor helped to choose."""
        return self.bank.coefficients[self.best(count, fold), fold].mean(dim=0)

    def held_out(self, count: int) -> Tensor:
        """Each image's logits, from its fold's averaged head."""
        heads = [self.averaged(count, fold) for fold in range(int(self.bank.folds.max()) + 1)]
        return out_of_fold(self.bank.features, torch.stack(heads), self.bank.folds)


def score_bank(validation: Validation, config: BankConfig, objective: Objective, plain: bool = False) -> ScoredBank:
    """`validation` is on features, with all folds. With `plain`, only ERM's heads may be chosen."""
    findings = validation.findings
    probes = findings.summary.probes
    groups = findings.predictions
    names = [probe.name for probe in probes]
    if objective in GROUP_OBJECTIVES:
        bias = validation.factory.train.bias
        assert bias is not None
        _, renumbered = bias.unique(return_inverse=True)  # So that a value of the test split alone changes nothing.
        groups = torch.cat([groups, renumbered[None]])
        names.append("bias values")
    bank = train_bank(validation.factory, findings.folds, ~findings.suspects, groups, config)

    barred = {number for number, probe in enumerate(probes) if probe.outdone}
    if plain:
        barred = set(range(len(groups)))
    allowed = [head for head, candidate in enumerate(bank.candidates) if candidate.probe not in barred]
    parts = outside_folds(findings.folds).T
    scores = []
    for logits in bank.each_held_out():
        scores.append([validation.score(logits, objective, part) for part in parts])
    return ScoredBank(bank, names, allowed, torch.tensor(scores, dtype=torch.float64))


def starting_heads(features: MethodFactory, run: Validation, plain: bool) -> list[Tensor]:
    """For each of a run's models, a linear head that did not train on the images that score it. It reads no bias.

    Where folds score the run, those images do not help to choose the head either.
    """
    config = bank_for(len(features.train), features.dataset.classes)
    count = 1 if plain else config.averaged
    on_all_folds = Validation(features, run.proxy, run.spec.model_copy(update={"scored_on": "all_folds"}))
    scored = score_bank(on_all_folds, config, "blind", plain)
    if not run.in_folds:
        bank = train_bank(features, run.folds, ~run.findings.suspects, run.findings.predictions, config)
        return [bank.coefficients[scored.best(count), 0].mean(dim=0)]
    heads = [scored.averaged(count, fold) for fold in run.held]
    if run.refits:
        heads.append(scored.averaged(count))
    return heads


class BankLearner(Learner):
    """Trains a bank of logit-adjusted linear heads on frozen features at once, and averages the best."""

    Config = BankConfig
    seeded = False
    compares_models = True
    quick = True  # The ridge proxy has trained the bank already, and it is cached.

    def obstacle(self, model: ResolvedModel, proxy: ResolvedProxy) -> Obstacle | None:
        if not model.frozen:
            return Obstacle("a frozen backbone", "model.backbone=auto")
        if proxy.scored_on != "all_folds":
            return Obstacle("to be scored on all folds", "proxy.scored_on=all_folds")
        return None

    def cost(self, images: int, classes: int) -> float:
        return BankConfig().cost(images, classes)

    def learn(self, task: Task) -> Generator[EpochResult, None, Trained]:
        started = time.perf_counter()
        validation = task.validation
        count = task.config.averaged
        plain = validation.nothing_is_left and task.objective not in GROUP_OBJECTIVES
        if task.objective == "target":  # A few images cannot choose among heads that are debiased against nothing.
            plain = not validation.findings.summary.evidence
        scored = score_bank(validation, task.config, task.objective, plain)
        logits = scored.held_out(count)
        objective = validation.score(logits, task.objective)
        seconds = time.perf_counter() - started
        candidates = _candidates(scored, scored.best(count))
        yield EpochResult(task.train.epochs, objective, seconds, validation.accuracies(logits), candidates=candidates)
        model = linear_classifier(scored.averaged(count))
        device = validation.factory.dist.device
        return Trained(model, 0, objective, lambda inputs: model(inputs.to(device)), lambda: logits)


def linear_classifier(coefficients: Tensor) -> Classifier:
    """On features. `coefficients` has a column for each class, and the intercepts as its last row."""
    layer = nn.Linear(len(coefficients) - 1, coefficients.shape[1], device=coefficients.device)
    with torch.no_grad():
        layer.weight.copy_(coefficients[:-1].T)
        layer.bias.copy_(coefficients[-1])
    return Classifier(nn.Identity(), 0, nn.Sequential(layer)).requires_grad_(False)


def _candidates(scored: ScoredBank, chosen: list[int]) -> list[dict[str, Any]]:
    """A row of trials.parquet for each head."""
    return [
        {
            "objective": float(scored.scores[head, ALL_FOLDS]),
            "proxy": None if candidate.probe is None else scored.names[candidate.probe],
            "eta": float(candidate.eta),
            "penalty": candidate.penalty,
            "chosen": head in chosen,
        }
        for head, candidate in enumerate(scored.bank.candidates)
    ]
