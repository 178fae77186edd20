"""The findings beside the images that they are about, with doubts of the test labels too."""

import itertools
from functools import cached_property

import torch
from torch import Tensor

from raydebias.data.prepared import Data
from raydebias.selection.findings import Findings
from raydebias.selection.proxies.base import Doubts
from raydebias.store.findings import FOUND, NONE
from raydebias.trials.inputs import Examined

# Of every eight images to mark: conflicts teach most, typical ones name the usual value, and suspects get checked.
TURNS = ("conflict", "typical", "conflict", "conflict", "typical", "conflict", "suspect", "conflict")
# A proxy with these reasons may have met conflicts that it cannot prove.
DOUBTFUL_ERRORS = ("sure errors", "some sure errors", "unsure errors")


class Inspection:
    """Rows are the training, validation and test images in turn. The probes judge the first two."""

    def __init__(self, data: Data, examined: Examined, findings: Findings, test_doubts: Doubts) -> None:
        self.data = data
        self.examined = examined
        self.findings = findings.to(torch.device("cpu"))
        self.images = data.pooled + data.test
        self.labels = torch.from_numpy(self.images.labels)
        self.bias = torch.from_numpy(self.images.bias)
        self.suspects = torch.cat([self.findings.suspects, test_doubts.suspects & ~examined.test.checked])
        self.second_opinions = torch.cat([self.findings.second_opinions, test_doubts.second_opinions])
        summary = findings.summary
        self.judged_labels = self.labels[: summary.images]
        self.margins = self.findings.signed_margins(self.judged_labels)
        self.conflicts = self.findings.conflicts(self.judged_labels).nonzero().flatten()
        others = [number for number, probe in enumerate(summary.probes) if probe.trusted and number != summary.best]
        self.shown_probes = [summary.best, *others]

    def describe(self, row: int) -> dict[str, str]:
        item = self.images.items[row]
        return {"path": item.name, "split": item.split, "label": item.noisy or item.label}

    @property
    def marks_help(self) -> bool:
        """Marks point out conflicts. They do nothing where there are none, or where the shortcut is ignored."""
        summary = self.findings.summary
        known = self.bias[: summary.images] >= 0
        if self.images.generated or known.all() or (summary.survey and summary.survey.shortcuts):
            return False
        if known.any() or summary.proxy_says == FOUND:
            return True
        return summary.proxy_says != NONE and summary.reason in DOUBTFUL_ERRORS and summary.conflicts > 0

    @cached_property
    def listed_names(self) -> list[str]:
        """Those of the images that were left out too."""
        images = self.data.images
        return [] if images.generated else [*images.names, *(item.name for item in images.left_out)]

    def marking_order(self) -> list[int]:
        """The judged rows, those whose bias value would teach most first. Those that have one come last."""
        margins = self.margins[self.shown_probes]
        standardised = margins / margins.std(dim=1, keepdim=True).clamp(min=1e-9)
        rising = standardised.mean(dim=0).argsort(stable=True)
        unknown = rising[self.bias[rising] < 0]
        doubted = self.suspects[unknown]
        plain = unknown[~doubted]
        queues = {
            "conflict": iter(plain.tolist()),
            "typical": iter(self._typical(plain)),
            "suspect": iter(unknown[doubted].flip(0).tolist()),
        }
        order: list[int] = []
        for kind in itertools.islice(itertools.cycle(TURNS), 2 * len(unknown)):
            order += itertools.islice(queues[kind], 1)
        return list(dict.fromkeys(order + unknown.tolist() + rising.tolist()))

    def _typical(self, rising: Tensor) -> list[int]:
        """Of each class in turn. Its very surest images are much alike, so these start a quarter of the way down."""
        by_class = []
        for label in self.judged_labels.unique():
            falling = rising[self.labels[rising] == label].flip(0)
            by_class.append(falling[len(falling) // 4 :].tolist())
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_class))
        return [row for row in in_turn if row is not None]
