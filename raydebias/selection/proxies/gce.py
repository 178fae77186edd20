"""A proxy for any model: short runs with the generalised cross-entropy (GCE), which favours the easiest cue."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from raydebias.data.dataset import POOLED, Split
from raydebias.maths.shortcut import balance_for, error_odds, shortcut_evidence
from raydebias.models.weights import under_prefix, with_prefix
from raydebias.selection.findings import Findings, counts
from raydebias.selection.folds import FEWEST_CONFLICTS, assign_folds, scoring_folds
from raydebias.selection.proxies.base import Doubts, Proxy, ProxyInputs
from raydebias.selection.proxies.gce_folds import FoldTrainer
from raydebias.selection.proxies.gce_screening import look_mislabelled
from raydebias.store.findings import CANNOT_TELL, FOUND, FindingsSummary, Probe, Reason

CLEAR_EVIDENCE = 0.5


class GceProxy(Proxy):
    hides_suspects = True
    own_settings = ("epochs", "lr", "q", "folds", "batch_size", "screen_labels")

    @classmethod
    def fit(cls, inputs: ProxyInputs) -> Self:
        dataset = inputs.trained
        spec = inputs.spec
        trainer = FoldTrainer.of(inputs)
        val = trainer.factory.load(dataset.val)
        networks, logits = trainer.cross_fit()
        weights: dict[str, Tensor] = {}
        for fold, network in enumerate(networks):
            weights |= with_prefix(f"fold.{fold}", network.model.state_dict())

        held_out = logits.softmax(dim=1)
        train_size = len(held_out)
        confidence, predictions = torch.cat([held_out, _probabilities(trainer, weights, val)]).max(dim=1)
        labels = dataset.labels(POOLED)
        suspects = torch.zeros_like(labels, dtype=torch.bool)
        if spec.screen_labels:
            doubted = look_mislabelled(trainer, predictions[:train_size], val, predictions[train_size:])
            suspects = doubted & ~dataset.checked(POOLED)
        conflicts = (predictions != labels) & ~suspects
        counted = counts(conflicts, suspects, train_size)

        # The proxy is as sure of a wrong label's error as of a shortcut's, so suspects are left out.
        kept = ~suspects[:train_size]
        odds = error_odds(held_out[kept], labels[:train_size][kept])
        evidence = shortcut_evidence(odds) if spec.guard else 1.0
        in_folds = scoring_folds(spec, counted["train_conflicts"], counted["val_conflicts"], evidence) > 0
        reason = weigh_odds(odds, counted["train_conflicts"])
        summary = FindingsSummary(
            proxy_says=FOUND if reason == "sure errors" else CANNOT_TELL,  # A weak shortcut gives the odds of none.
            reason=reason,
            evidence=evidence,
            balance=balance_for(len(dataset.classes), in_folds),
            probes=[Probe(name="a quickly trained network", trusted=counted["train_conflicts"] > 0)],
            odds=odds,
            **counted,
        )
        strata = 2 * labels + conflicts  # Each fold gets its share of each class's conflicts.
        folds = assign_folds(strata, dataset.units(POOLED), spec.cv_folds, spec.seed)
        margins = (2 * confidence - 1).clamp(min=0)
        return cls(Findings(summary, folds, suspects, predictions[None], margins[None], predictions), weights)

    def predict_test(self, inputs: ProxyInputs) -> Tensor:
        trainer = FoldTrainer.of(inputs)
        test = trainer.factory.load(inputs.trained.unseal_test())
        return _probabilities(trainer, self.weights, test).argmax(dim=1)

    def doubt_test(self, inputs: ProxyInputs) -> Doubts:
        if not self.findings.summary.suspects:  # The judges cannot tell wrong labels here, or there are none.
            return super().doubt_test(inputs)
        trainer = FoldTrainer.of(inputs)
        trainer = replace(trainer, spec=trainer.spec.model_copy(update={"screen_labels": True}))
        train_size = len(trainer.factory.train)
        test = trainer.factory.load(inputs.trained.unseal_test())
        predictions = self.predict_test(inputs)
        doubted = look_mislabelled(trainer, self.findings.predictions[0, :train_size].cpu(), test, predictions)
        return Doubts(doubted[train_size:], predictions)


def weigh_odds(odds: float, train_conflicts: int) -> Reason:
    """The odds decide, whether or not `proxy.guard` heeds them."""
    evidence = shortcut_evidence(odds)
    if train_conflicts < FEWEST_CONFLICTS:
        return "too few conflicts"
    if evidence >= CLEAR_EVIDENCE:
        return "sure errors"
    if evidence > 0:
        return "some sure errors"
    return "unsure errors"


def _probabilities(trainer: FoldTrainer, weights: dict[str, Tensor], split: Split) -> Tensor:
    """The mean over the folds' networks, for images that none of them saw."""
    folds = sorted({int(name.split(".")[1]) for name in weights})
    probabilities = []
    for fold in folds:
        network = trainer.network(fold, torch.arange(len(trainer.factory.train)))
        network.model.load_state_dict(under_prefix(f"fold.{fold}", weights))
        probabilities.append(network.logits(split).softmax(dim=1))
    return torch.stack(probabilities).mean(dim=0)
