"""The bias proxy: networks that take the shortcut, so that their errors mark the images that contradict it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.data.dataset import POOLED, POOLED_SPLITS, Dataset, Split
from raydebias.maths.shortcut import balance_for, balanced_accuracy, error_odds, shortcut_evidence
from raydebias.models.weights import pack, under_prefix, with_prefix
from raydebias.selection.folds import assign_folds, scoring_folds
from raydebias.selection.gce_folds import cross_fit, fold_learner
from raydebias.selection.gce_screening import screen
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.manifest import ProxySummary
from raydebias.training.factory import MethodFactory


@dataclass(frozen=True)
class GceProxy:
    """Frozen for a whole study: every trial, on every machine, is scored on the same hard images."""

    spec: ProxySpec
    precision: str
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, factory: MethodFactory, spec: ProxySpec, precision: str = "auto") -> "GceProxy":
        dataset, val = factory.dataset, factory.load(factory.dataset.val)
        networks, logits = cross_fit(factory, spec, precision)
        held_out = logits.softmax(dim=1)
        tensors: dict[str, Tensor] = {}
        for fold, learner in enumerate(networks):
            tensors |= with_prefix(f"fold.{fold}", learner.model.state_dict())
        proxy = cls(spec, precision, tensors)
        for name, probabilities in (("train", held_out), ("val", proxy.probabilities(factory, val))):
            confidence, predictions = probabilities.max(dim=1)
            tensors |= with_prefix(name, {"predictions": predictions, "confidence": confidence})
        if spec.screen_labels:
            proxy._screen(factory, val)
        proxy._weigh_evidence(held_out, dataset.labels("train"))
        hard_train, hard_val = (int(proxy.hard(split, dataset.labels(split)).sum()) for split in POOLED_SPLITS)
        in_folds = scoring_folds(spec, hard_train, hard_val, proxy.evidence) > 0
        proxy._store("balance", balance_for(len(dataset.classes), in_folds))
        if in_folds:  # Each fold gets its share of each class's hard images.
            labels = dataset.labels(POOLED)
            strata = 2 * labels + (proxy.for_methods(labels) != labels)
            tensors["folds"] = assign_folds(strata, dataset.units(POOLED), spec.cv_folds, spec.seed)
        return proxy

    def _screen(self, factory: MethodFactory, val: Split) -> None:
        """Count the images whose label looks wrong as easy, unless a person has confirmed that label."""
        train_guesses, val_guesses = map(self.predictions, POOLED_SPLITS)
        auto = self.spec.screen_labels == "auto"
        screened = screen(factory, self.spec, self.precision, train_guesses, (val, val_guesses), only_if_it_pays=auto)
        suspects = []
        for split, agreeing in zip(POOLED_SPLITS, screened, strict=True):
            guesses = self.predictions(split)
            doubted = (agreeing != guesses) & ~factory.dataset.checked(split)
            self.tensors[f"{split}.predictions"] = agreeing.where(doubted, guesses)
            suspects.append(doubted)
        self.tensors["suspects"] = torch.cat(suspects)

    def _weigh_evidence(self, held_out: Tensor, labels: Tensor) -> None:
        """Suspects are left out: the proxy is as sure of a wrong label's error as of a shortcut's."""
        kept = ~self.suspects[: len(labels)]
        odds = error_odds(held_out[kept], labels[kept])
        self._store("odds", odds)
        self._store("evidence", shortcut_evidence(odds) if self.spec.guard else 1)

    def _store(self, name: str, value: float) -> None:
        """So that a later release scores a resumed study as this one did."""
        self.tensors[name] = torch.tensor(value, dtype=torch.float64)

    def save(self, folder: Folder) -> None:
        folder.write(layout.PROXY, pack(self.tensors, {"precision": self.precision}))

    @property
    def folds(self) -> Tensor:
        return self.tensors["folds"]

    @property
    def suspects(self) -> Tensor:
        rows = sum(len(self.predictions(split)) for split in POOLED_SPLITS)
        return self.tensors.get("suspects", torch.zeros(rows, dtype=torch.bool))

    @property
    def evidence(self) -> float:
        return float(self.tensors["evidence"])

    def for_methods(self, labels: Tensor) -> Tensor:
        """The predictions for the pooled images, beside their `labels`."""
        return torch.cat([*map(self.predictions, POOLED_SPLITS)]).to(labels.device)

    def predictions(self, split: str) -> Tensor:
        return self.tensors[f"{split}.predictions"].cpu()

    def confidence(self, split: str) -> Tensor:
        return self.tensors[f"{split}.confidence"].cpu()

    def blind_score(self, correct: Tensor, labels: Tensor, hard: Tensor, classes: int, rows: object = None) -> float:
        """From plain accuracy, with no sign of a shortcut, to balanced accuracy with a clear one."""
        evidence, balance = self.evidence, float(self.tensors["balance"])
        balanced = balanced_accuracy(correct, labels, hard, balance, classes)
        return evidence * balanced + (1 - evidence) * int(correct.sum()) / len(correct)

    def hard(self, split: str, labels: Tensor) -> Tensor:
        """Which training or validation images contradict the shortcut, as far as the proxy can tell."""
        return self.predictions(split) != labels

    def summary(self, dataset: Dataset) -> ProxySummary:
        counts = {f"hard_{split}": int(self.hard(split, dataset.labels(split)).sum()) for split in POOLED_SPLITS}
        found = {name: float(self.tensors[name]) for name in ("odds", "evidence", "balance")}
        return ProxySummary.model_validate(counts | found | {"suspects": int(self.suspects.sum())})

    def probabilities(self, factory: MethodFactory, split: Split) -> Tensor:
        """The mean over the folds' networks, for images that none of them saw."""
        total = []
        for fold in sorted({int(name.split(".")[1]) for name in self.tensors if name.startswith("fold.")}):
            learner = fold_learner(factory, self.spec, self.precision, fold, torch.arange(len(factory.train)))
            learner.model.load_state_dict(under_prefix(f"fold.{fold}", self.tensors))
            total.append(learner.logits(split).softmax(dim=1))
        return torch.stack(total).mean(dim=0)
