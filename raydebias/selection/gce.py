"""The bias proxy: networks that take the shortcut, so that their errors mark the images that contradict it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.data.dataset import POOLED, POOLED_SPLITS, Dataset, Split
from raydebias.maths.shortcut import balance_for, balanced_accuracy, error_odds, shortcut_evidence
from raydebias.models.weights import pack, under_prefix, with_prefix
from raydebias.selection.folds import assign_folds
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
        train, in_folds = factory.train, spec.scored_on in ("one_fold", "all_folds")
        networks, held_out = cross_fit(factory, spec, precision)
        held_out = held_out.softmax(dim=1)
        tensors: dict[str, Tensor] = {}
        for fold, learner in enumerate(networks):
            tensors |= with_prefix(f"fold.{fold}", learner.model.state_dict())
        odds = error_odds(held_out, train.labels.cpu())
        # Stored, so that a later release scores a resumed study as this one did.
        found = {
            "odds": odds,
            "evidence": shortcut_evidence(odds) if spec.guard else 1,
            "balance": balance_for(len(factory.dataset.classes), in_folds),
        }
        tensors |= {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}
        proxy, val = cls(spec, precision, tensors), factory.load(factory.dataset.val)
        for name, probabilities in (("train", held_out), ("val", proxy.probabilities(factory, val))):
            confidence, predictions = probabilities.max(dim=1)
            tensors |= with_prefix(name, {"predictions": predictions, "confidence": confidence})
        if spec.screen_labels:
            labels = factory.dataset.labels(POOLED)
            before = proxy.for_methods(labels)
            screened = screen(factory, spec, precision, proxy.predictions("train"), (val, proxy.predictions("val")))
            tensors["train.predictions"], tensors["val.predictions"] = screened
            tensors["suspects"] = proxy.for_methods(labels) != before
        if in_folds:  # Each fold gets its share of each class's hard images.
            labels, units = factory.dataset.labels(POOLED), factory.dataset.units(POOLED)
            strata = 2 * labels + (proxy.for_methods(labels) != labels)
            tensors["folds"] = assign_folds(strata, units, spec.cv_folds, spec.seed)
        return proxy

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
        return ProxySummary.model_validate(
            counts | {name: float(self.tensors[name]) for name in ("odds", "evidence", "balance")}
        )

    def probabilities(self, factory: MethodFactory, split: Split) -> Tensor:
        """The mean over the folds' networks, for images that none of them saw."""
        total = []
        for fold in sorted({int(name.split(".")[1]) for name in self.tensors if name.startswith("fold.")}):
            learner = fold_learner(factory, self.spec, self.precision, fold, torch.arange(len(factory.train)))
            learner.model.load_state_dict(under_prefix(f"fold.{fold}", self.tensors))
            total.append(learner.logits(split).softmax(dim=1))
        return torch.stack(total).mean(dim=0)
