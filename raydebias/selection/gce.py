"""The bias proxy: networks that take the shortcut, so that their errors mark the images that contradict it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.data.dataset import Dataset, Split
from raydebias.maths.shortcut import balance_for, balanced_accuracy, error_odds, shortcut_evidence
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.selection.gce_folds import cross_fit, fold_learner
from raydebias.selection.gce_screening import screen
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.manifest import (
    ProxySummary,
)
from raydebias.training.factory import MethodFactory


@dataclass(frozen=True)
class GceProxy:
    """Frozen for a whole study: every trial, on every machine, is scored on the same hard images."""

    spec: ProxySpec
    precision: str
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, factory: MethodFactory, spec: ProxySpec, precision: str = "auto") -> "GceProxy":
        train = factory.train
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
            "balance": balance_for(len(factory.dataset.classes)),
        }
        tensors |= {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}
        proxy = cls(spec, precision, tensors)
        for name, probabilities in (("train", held_out), ("val", proxy.probabilities(factory, factory.val))):
            confidence, predictions = probabilities.max(dim=1)
            tensors |= with_prefix(name, {"predictions": predictions, "confidence": confidence})
        if spec.screen_labels:
            screened = screen(
                factory, spec, precision, proxy.predictions("train"), (factory.val, proxy.predictions("val"))
            )
            tensors["train.predictions"], tensors["val.predictions"] = screened
        return proxy

    @classmethod
    def load(cls, folder: Folder, spec: ProxySpec) -> "GceProxy":
        data = folder.read(layout.PROXY)
        if data is None:
            raise FileNotFoundError(f"{folder}/{layout.PROXY} is missing")
        tensors, record = unpack(data)
        return cls(spec, record["precision"], tensors)

    def save(self, folder: Folder) -> None:
        folder.write(layout.PROXY, pack(self.tensors, {"precision": self.precision}))

    def predictions(self, split: str) -> Tensor:
        return self.tensors[f"{split}.predictions"].cpu()

    def confidence(self, split: str) -> Tensor:
        return self.tensors[f"{split}.confidence"].cpu()

    def blind_score(self, correct: Tensor, labels: Tensor, hard: Tensor, classes: int) -> float:
        """From plain accuracy, with no sign of a shortcut, to balanced accuracy with a clear one."""
        evidence, balance = float(self.tensors["evidence"]), float(self.tensors["balance"])
        balanced = balanced_accuracy(correct, labels, hard, balance, classes)
        return evidence * balanced + (1 - evidence) * int(correct.sum()) / len(correct)

    def hard(self, split: str, labels: Tensor) -> Tensor:
        """Which training or validation images contradict the shortcut, as far as the proxy can tell."""
        return self.predictions(split) != labels

    def hard_among(self, factory: MethodFactory, split: Split) -> Tensor:
        return self.probabilities(factory, split).argmax(dim=1) != split.labels.cpu()

    def summary(self, dataset: Dataset) -> ProxySummary:
        splits = {"train": dataset.train, "val": dataset.val}
        counts = {f"hard_{name}": int(self.hard(name, split.labels).sum()) for name, split in splits.items()}
        return ProxySummary.model_validate(
            counts | {name: float(self.tensors[name]) for name in ("odds", "evidence", "balance")}
        )

    def probabilities(self, factory: MethodFactory, split: Split) -> Tensor:
        """The mean over the folds' networks, for images that none of them saw."""
        total = []
        for fold in range(self.spec.folds):
            learner = fold_learner(factory, self.spec, self.precision, fold, torch.arange(len(factory.train)))
            learner.model.load_state_dict(under_prefix(f"fold.{fold}", self.tensors))
            total.append(learner.logits(split.inputs).softmax(dim=1))
        return torch.stack(total).mean(dim=0)
