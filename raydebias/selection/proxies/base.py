"""The contract of a proxy: classifiers that take the shortcut, so that their errors are the conflicts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from raydebias.config.resolved import ResolvedModel, ResolvedProxy
from raydebias.config.sections import TrainSpec
from raydebias.data.dataset import Dataset
from raydebias.maths.shortcut import balanced_accuracy
from raydebias.parallel import DistContext
from raydebias.selection.findings import Findings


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
    def cost(cls, images: int, classes: int) -> float:
        """Roughly, in ERM steps of a head, for `--dry-run`."""
        return 0
