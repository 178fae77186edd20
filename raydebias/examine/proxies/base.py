"""The contract of a proxy, whose classifiers take the shortcut so that their errors are the conflicts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from raydebias.config.sections import ResolvedModel, ResolvedProxy, TrainSpec
from raydebias.images.dataset import Dataset
from raydebias.maths.evidence import balanced_accuracy
from raydebias.parallel import DistContext
from raydebias.store.findings import FindingsSummary

PER_IMAGE = ("folds", "suspects", "predictions", "margins", "second_opinions")


@dataclass(frozen=True)
class Findings:
    """Fixed for a whole study, so that all its runs are scored alike. Rows are the training, then validation images."""

    summary: FindingsSummary
    folds: Tensor
    suspects: Tensor  # Images whose label looks wrong.
    predictions: Tensor  # (probe, row), each from a classifier that did not train on the image.
    margins: Tensor  # (probe, row): how sure each prediction is, from 0.
    second_opinions: Tensor  # The class to consider where a label is wrong.

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in PER_IMAGE}

    def to(self, device: torch.device) -> "Findings":
        return Findings(self.summary, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def guesses(self, labels: Tensor, rank: int = 1) -> Tensor:
        """A probe's predictions. They agree with every suspect label, so that no method weights one up.

        Ranks past the number of probes that may guide a method start again from the best.
        """
        ranked = self.summary.guiding
        return labels.where(self.suspects, self.predictions[ranked[(rank - 1) % len(ranked)]])

    def conflicts(self, labels: Tensor) -> Tensor:
        return self.guesses(labels) != labels

    def signed_margins(self, labels: Tensor) -> Tensor:
        """Negative where a probe gives another class than the label."""
        return self.margins.where(self.predictions == labels, -self.margins)


def counts(conflicts: Tensor, suspects: Tensor, train_size: int) -> dict[str, Any]:
    """The summary's fields that every proxy fills in the same way."""
    return {
        "images": len(conflicts),
        "train_conflicts": int(conflicts[:train_size].sum()),
        "val_conflicts": int(conflicts[train_size:].sum()),
        "suspects": int(suspects.sum()),
    }


@dataclass(frozen=True)
class ProxyInputs:
    dataset: Dataset  # It has no test images.
    model: ResolvedModel
    spec: ResolvedProxy
    train: TrainSpec
    dist: DistContext


class Doubts(NamedTuple):
    suspects: Tensor
    second_opinions: Tensor


@dataclass(frozen=True)
class Proxy(ABC):
    """Its findings and its weights are all that is stored of it."""

    findings: Findings
    weights: dict[str, Tensor]

    reads_features: ClassVar[bool] = False  # Of a pretrained backbone. Every image is then encoded for it.
    hides_suspects: ClassVar[bool] = False  # From the methods that find conflicts by themselves.
    own_settings: ClassVar[tuple[str, ...]] = ()  # The keys of the proxy section that no other kind reads.
    fixed_settings: ClassVar[dict[str, Any]] = {}  # Other kinds' keys, with the value that it behaves as.

    @classmethod
    @abstractmethod
    def fit(cls, inputs: ProxyInputs) -> Self:
        """From the training and validation images and their classes alone."""

    @abstractmethod
    def predict_test(self, inputs: ProxyInputs, test: Dataset) -> Tensor:
        """The best probe's class for each test image, for a final run's scores."""

    def doubt_test(self, inputs: ProxyInputs, test: Dataset) -> Doubts:
        """Which test labels look wrong, for the audit."""
        return Doubts(torch.zeros(len(test), dtype=torch.bool), test.labels)

    def blind_score(self, correct: Tensor, labels: Tensor, rows: Tensor, classes: int) -> float:
        """From plain accuracy, with no sign of a shortcut, to balanced accuracy with a clear one.

        `rows` is the mask of the images that `correct` and `labels` are of.
        """
        findings = self.findings
        summary = findings.summary
        conflicts = (findings.predictions[summary.best, rows] != labels) & ~findings.suspects[rows]
        balanced = balanced_accuracy(correct, labels, conflicts, summary.balance, classes)
        plain = int(correct.sum()) / len(correct)
        return summary.evidence * balanced + (1 - summary.evidence) * plain

    @classmethod
    def cost(cls, spec: ResolvedProxy, images: int, classes: int) -> float:
        """Roughly, in ERM steps of 256 images, for `--dry-run`."""
        return 0
