"""The bias proxy: networks that take the shortcut, so that their errors mark the images that contradict it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raydebias.data.batches import Batch
from raydebias.data.dataset import Dataset, Split
from raydebias.maths.shortcut import balance_for, balanced_accuracy, error_odds, shortcut_evidence
from raydebias.methods.parts.stages import ShortcutLearner
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.spec.sections import ProxySpec, TrainSpec
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.training.loop import train_epoch
from raydebias.training.session import Session

# Smaller data gets smaller batches, and then several passes, so that an epoch has at least this many steps.
STEPS_PER_EPOCH = 100


@dataclass(frozen=True)
class Proxy:
    """Frozen for a whole study: every trial, on every machine, is scored on the same hard images."""

    spec: ProxySpec
    precision: str
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, session: Session, spec: ProxySpec, precision: str = "auto") -> "Proxy":
        train = session.train
        folds = torch.from_numpy(np.random.default_rng(spec.seed).permutation(len(train)) % spec.folds)
        held_out = torch.zeros(len(train), len(session.dataset.classes))
        tensors: dict[str, Tensor] = {}
        for fold in range(spec.folds):
            learner = _learner(session, spec, precision, fold, (folds != fold).nonzero().squeeze(1))
            for epoch in range(spec.epochs):
                train_epoch(learner, epoch, [spec.seed, "proxy", fold])
            # Out of fold, because a network that has memorised an image cannot get it wrong.
            held_out[folds == fold] = _probabilities(learner, train.inputs)[folds == fold]
            tensors |= with_prefix(f"fold.{fold}", learner.model.state_dict())
        odds = error_odds(held_out, train.labels.cpu())
        # Stored, so that a later release scores a resumed study as this one did.
        found = {
            "odds": odds,
            "evidence": shortcut_evidence(odds) if spec.guard else 1,
            "balance": balance_for(len(session.dataset.classes)),
        }
        tensors |= {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}
        proxy = cls(spec, precision, tensors)
        for name, probabilities in (("train", held_out), ("val", proxy.probabilities(session, session.val))):
            confidence, predictions = probabilities.max(dim=1)
            tensors |= with_prefix(name, {"predictions": predictions, "confidence": confidence})
        return proxy

    @classmethod
    def load(cls, folder: Folder, spec: ProxySpec) -> "Proxy":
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

    def hard_among(self, session: Session, split: Split) -> Tensor:
        return self.probabilities(session, split).argmax(dim=1) != split.labels.cpu()

    def summary(self, dataset: Dataset) -> dict[str, float]:
        splits = {"train": dataset.train, "val": dataset.val}
        counts = {f"hard_{name}": int(self.hard(name, split.labels).sum()) for name, split in splits.items()}
        return {**counts, **{name: float(self.tensors[name]) for name in ("odds", "evidence", "balance")}}

    def probabilities(self, session: Session, split: Split) -> Tensor:
        """The mean over the folds' networks, for images that none of them saw."""
        total = []
        for fold in range(self.spec.folds):
            learner = _learner(session, self.spec, self.precision, fold, torch.arange(len(session.train)))
            learner.model.load_state_dict(under_prefix(f"fold.{fold}", self.tensors))
            total.append(_probabilities(learner, split.inputs))
        return torch.stack(total).mean(dim=0)


class _FoldLearner(ShortcutLearner):
    """Trains on `rows` alone, without copying their images."""

    rows: Tensor

    def batches(self) -> Iterator[Batch]:
        run = self.run
        passes = -(-STEPS_PER_EPOCH * run.train.batch_size // len(self.rows))
        order = self.rows[run.tensor(np.concatenate([run.rng.permutation(len(self.rows)) for _ in range(passes)]))]
        steps = max(1, min(-(-len(order) // run.train.batch_size), len(order) // 2))
        return map(run.batch, order.tensor_split(steps))


def _learner(session: Session, spec: ProxySpec, precision: str, fold: int, rows: Tensor) -> _FoldLearner:
    batch_size = min(max(len(rows) // STEPS_PER_EPOCH, 16), 256)
    train = TrainSpec(
        epochs=spec.epochs, batch_size=batch_size, lr=spec.lr, weight_decay=0, schedule="constant", precision=precision
    )
    config = ShortcutLearner.Config(q=spec.q)
    learner = session.build(_FoldLearner, config, train, [spec.seed, "proxy", fold], session.train.labels)
    learner.rows = rows.to(session.world.device)
    return learner


def _probabilities(learner: ShortcutLearner, inputs: Tensor) -> Tensor:
    return learner.run.predict(learner.model, inputs).softmax(dim=1).float().cpu()
