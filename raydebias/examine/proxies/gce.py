"""A proxy for any model: short runs with the generalised cross-entropy (GCE), which favours the easiest cue."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec, ResolvedProxy, TrainSpec
from raydebias.examine.folds import FEWEST_CONFLICTS, assign_folds, scoring_folds
from raydebias.examine.proxies.base import Doubts, Findings, Proxy, ProxyInputs, counts
from raydebias.images.batches import Batch
from raydebias.images.dataset import Dataset, Split
from raydebias.maths.evidence import (
    balance_for,
    error_odds,
    margins,
    mislabelled_below,
    screening_pays,
    shortcut_evidence,
)
from raydebias.maths.weighting import boost_for
from raydebias.methods.parts.stages import ShortcutStage
from raydebias.models.backbones import BUILT_IN
from raydebias.models.weights import under_prefix, with_prefix
from raydebias.store.findings import CANNOT_TELL, FOUND, FindingsSummary, Probe, Reason
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch

# Smaller data gets smaller batches, and then several passes, so that an epoch has at least this many steps.
STEPS_PER_EPOCH = 100
# Where the batch is given, as for a deep network, whose steps cost much however small they are.
DEEP_STEPS_PER_EPOCH = 10
SMALLEST_BATCH = 16
LARGEST_BATCH = 256
ROUNDS = 2
MOSTLY_KEPT = 0.8  # Then another round would learn the same.
FEWEST_ERRORS = 20  # Among fewer, the judges could show nothing clearly.
CLEAR_EVIDENCE = 0.5


def _batch_size(images: int, steps: int) -> int:
    return min(max(images // steps, SMALLEST_BATCH), LARGEST_BATCH)


class FoldNetwork(ShortcutStage):
    """Trains on `rows` alone, without copying their images."""

    rows: Tensor
    passes: int
    favoured: Tensor | None = None  # Which of the rows fill half of each batch.
    row_wise = True

    def batches(self) -> Iterator[Batch]:
        run = self.run
        count = len(self.rows)
        if self.favoured is None:
            order = np.concatenate([run.rng.permutation(count) for _ in range(self.passes)])
        else:
            chances = np.where(self.favoured.numpy(), boost_for(self.favoured, 0.5), 1)
            order = run.rng.choice(count, count * self.passes, p=chances / chances.sum())
        return run.batches(self.rows[run.tensor(order)].tensor_split(run.steps_per_pass))

    def logits(self, inputs: Split) -> Tensor:
        return self.run.predict(self.model, inputs).float().cpu()


@dataclass(frozen=True)
class FoldTrainer:
    factory: MethodFactory  # On the training split.
    spec: ProxySpec
    precision: str
    schedule: str = "constant"

    @classmethod
    def of(cls, inputs: ProxyInputs) -> "FoldTrainer":
        factory = MethodFactory(inputs.dataset, inputs.model, inputs.dist)
        spec = inputs.spec
        is_deep = not inputs.model.frozen and inputs.model.backbone not in BUILT_IN
        if is_deep and not spec.batch_size:
            # At most the classifier's batch, which must fit the GPU anyway.
            suited = _batch_size(len(factory.train), 2 * DEEP_STEPS_PER_EPOCH)
            spec = spec.model_copy(update={"batch_size": min(suited, inputs.train.batch_size)})
        return cls(factory, spec, inputs.train.precision)

    def network(self, fold: int, rows: Tensor) -> FoldNetwork:
        """An untrained one, for these rows of the training set."""
        factory = self.factory
        spec = self.spec
        batch_size = spec.batch_size or _batch_size(len(rows), STEPS_PER_EPOCH)
        train = TrainSpec(
            epochs=spec.epochs,
            min_steps=1,  # The network counts its own passes.
            batch_size=batch_size,
            lr=spec.lr,
            weight_decay=0,
            schedule=self.schedule,
            precision=self.precision,
        )
        config = ShortcutStage.Config(q=spec.q)
        network = factory.build(FoldNetwork, config, train, [spec.seed, "proxy", fold], factory.train.labels)
        network.rows = rows.to(factory.dist.device)
        steps = DEEP_STEPS_PER_EPOCH if spec.batch_size else STEPS_PER_EPOCH
        network.passes = math.ceil(steps * min(batch_size, len(rows)) / len(rows))
        drawn = len(rows) * network.passes
        network.run.own_steps = max(1, min(math.ceil(drawn / batch_size), drawn // 2))
        return network

    def cross_fit(self, favoured: Tensor | None = None) -> tuple[list[FoldNetwork], Tensor]:
        """Each fold's network, and the out-of-fold logits of the training set."""
        train = self.factory.train
        dataset = self.factory.dataset
        folds = assign_folds(train.labels, dataset.units[: len(train)], self.spec.folds, self.spec.seed).cpu()
        held_out = torch.zeros(len(train), dataset.classes)
        networks = []
        for fold in range(int(folds.max()) + 1):
            inside = folds == fold
            network = self.network(fold, (~inside).nonzero().squeeze(1))
            if favoured is not None:
                network.favoured = favoured[~inside]
            for epoch in range(self.spec.epochs):
                train_epoch(network, epoch, [self.spec.seed, "proxy", fold])
            held_out[inside] = network.logits(train.where(inside.to(train.labels.device)))
            networks.append(network)
        return networks, held_out


def look_mislabelled(trainer: FoldTrainer, predictions: Tensor, other: Split, other_predictions: Tensor) -> Tensor:
    """Which of the proxy's errors look like wrong labels: in the training set, and then in one other split.

    Under `screen_labels: auto` none does, unless the first judges clearly tell wrong labels from conflicts.
    """
    spec = trainer.spec
    labels = trainer.factory.train.labels.cpu()
    classes = trainer.factory.dataset.classes
    errors = predictions != labels
    none = torch.zeros(len(labels) + len(other), dtype=torch.bool)
    must_pay = spec.screen_labels == "auto"
    if must_pay and errors.sum() < FEWEST_ERRORS:
        return none

    shifts = np.random.default_rng(spec.seed).integers(1, classes, len(labels))
    wrong_labels = (labels + torch.from_numpy(shifts)) % classes
    judge_trainer = replace(trainer, spec=spec.model_copy(update={"q": 0}), schedule="cosine")
    # The first judges learn from more wrong labels than conflicts, so others follow that favour only what those kept.
    favoured = errors
    for number in range(ROUNDS):
        judges, logits = judge_trainer.cross_fit(favoured)
        found = margins(logits, labels, predictions)
        relabelled = margins(logits, wrong_labels, predictions)[~errors]
        if must_pay and number == 0 and not screening_pays(found[errors], relabelled):
            return none
        bound = mislabelled_below(found[errors], relabelled)
        favoured = errors & (found >= bound)
        if favoured.sum() > MOSTLY_KEPT * errors.sum():
            break

    other_labels = other.labels.cpu()
    other_logits = torch.stack([judge.logits(other) for judge in judges]).mean(dim=0)
    other_found = margins(other_logits, other_labels, other_predictions)
    return torch.cat([errors & (found < bound), (other_predictions != other_labels) & (other_found < bound)])


class GceProxy(Proxy):
    hides_suspects = True
    own_settings = ("epochs", "lr", "q", "folds", "batch_size", "screen_labels")

    @classmethod
    def cost(cls, spec: ResolvedProxy, images: int, classes: int) -> float:
        judges = 1 if spec.screen_labels == "auto" else ROUNDS * spec.screen_labels
        return (1 + judges) * spec.epochs * (spec.folds - 1) * images / LARGEST_BATCH

    @classmethod
    def fit(cls, inputs: ProxyInputs) -> Self:
        dataset = inputs.dataset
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
        labels = dataset.labels
        suspects = torch.zeros_like(labels, dtype=torch.bool)
        if spec.screen_labels:
            doubted = look_mislabelled(trainer, predictions[:train_size], val, predictions[train_size:])
            suspects = doubted & ~dataset.checked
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
            balance=balance_for(dataset.classes, in_folds),
            probes=[Probe(name="a quickly trained network", trusted=counted["train_conflicts"] > 0)],
            odds=odds,
            **counted,
        )
        strata = 2 * labels + conflicts  # Each fold gets its share of each class's conflicts.
        folds = assign_folds(strata, dataset.units, spec.cv_folds, spec.seed)
        margins = (2 * confidence - 1).clamp(min=0)
        return cls(Findings(summary, folds, suspects, predictions[None], margins[None], predictions), weights)

    def predict_test(self, inputs: ProxyInputs, test: Dataset) -> Tensor:
        trainer = FoldTrainer.of(inputs)
        return _probabilities(trainer, self.weights, trainer.factory.load(test.whole)).argmax(dim=1)

    def doubt_test(self, inputs: ProxyInputs, test: Dataset) -> Doubts:
        if not self.findings.summary.suspects:  # The judges cannot tell wrong labels here, or there are none.
            return super().doubt_test(inputs, test)
        trainer = FoldTrainer.of(inputs)
        trainer = replace(trainer, spec=trainer.spec.model_copy(update={"screen_labels": True}))
        train_size = len(trainer.factory.train)
        images = trainer.factory.load(test.whole)
        predictions = self.predict_test(inputs, test)
        doubted = look_mislabelled(trainer, self.findings.predictions[0, :train_size].cpu(), images, predictions)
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
