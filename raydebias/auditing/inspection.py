"""The findings beside the images that they are about, as the audit's lists and the commands that follow it."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raydebias.config.document import PATH_KEYS
from raydebias.config.sections import DataSpec
from raydebias.examine.proxies.base import Doubts, Findings
from raydebias.images.data import Data
from raydebias.store import layout, ownership
from raydebias.store.findings import FOUND, NONE
from raydebias.store.folder import Folder
from raydebias.store.tables import csv_bytes
from raydebias.store.written import Written
from raydebias.trials.inputs import Examined

# Of every eight images to mark: conflicts teach most, typical ones name the usual value, and suspects get checked.
TURNS = ("conflict", "typical", "conflict", "conflict", "typical", "conflict", "suspect", "conflict")
# A proxy with these reasons may have met conflicts that it cannot prove.
DOUBTFUL_ERRORS = ("sure errors", "some sure errors", "unsure errors")
CONFLICT_COLUMNS = ("path", "split", "label", "prediction", "confidence")
SUSPECT_COLUMNS = ("path", "split", "label", "prediction", "confirm")
MARK_COLUMNS = ("path", "label", "bias")
LABEL_COLUMNS = ("path", "label")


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


def write_lists(
    written: Written, inspection: Inspection, to_mark: list[int], to_label: list[dict[str, str]] | None, spec: DataSpec
) -> dict[str, str]:
    """Returns the name that each list got, by its usual name."""
    kept = spec.files
    if ownership.SEARCH.wrote(written.out):
        kept.append(str(written.out / layout.SPLITS))  # It says what that search trained on.
    tables = {
        layout.CONFLICTS: csv_bytes(_conflicts(inspection), CONFLICT_COLUMNS),
        layout.SUSPECTS: csv_bytes(_suspects(inspection), SUSPECT_COLUMNS),
        layout.TO_MARK: csv_bytes(map(inspection.describe, to_mark), MARK_COLUMNS),
    }
    if to_label is not None:
        tables[layout.TO_LABEL] = csv_bytes(to_label, [*LABEL_COLUMNS, *inspection.images.id_columns])
    if not inspection.images.generated:
        tables[layout.SPLITS] = inspection.data.splits_csv()
    return {name: written.write_list(name, data, kept) for name, data in tables.items()}


def _conflicts(inspection: Inspection) -> list[dict[str, Any]]:
    """The surest first."""
    findings = inspection.findings
    best = findings.summary.best
    confidence = ((1 + findings.margins[best]) / 2).clamp(max=1).tolist()
    listed = []
    for row in sorted(inspection.conflicts.tolist(), key=lambda row: -confidence[row]):
        prediction = inspection.images.classes[findings.predictions[best, row]]
        listed.append(inspection.describe(row) | {"prediction": prediction, "confidence": round(confidence[row], 4)})
    return listed


def _suspects(inspection: Inspection) -> list[dict[str, Any]]:
    classes = inspection.images.classes
    rows = inspection.suspects.nonzero().flatten().tolist()
    return [inspection.describe(row) | {"prediction": classes[inspection.second_opinions[row]]} for row in rows]


@dataclass(frozen=True)
class Commands:
    data: DataSpec
    settings: list[str]  # The audit's `--set` values, which they repeat.
    out: Folder
    compared: Path | None

    def again(self, changes: Mapping[str, str] | None = None) -> str:
        compare = ["--compare", str(self.compared)] if self.compared else []
        return self._command(["audit"], [*compare, "--out", str(self.out)], changes)

    def search(self, changes: Mapping[str, str] | None = None, flags: Sequence[str] = ()) -> str:
        return self._command(["tune", "--space", "own_images"], flags, changes)

    def _command(self, start: list[str], flags: Sequence[str], changes: Mapping[str, str] | None) -> str:
        values = {}
        for text in self.settings:
            key, _, value = text.partition("=")
            key = key.strip()
            # A path that was typed from one folder must work from any.
            whole = getattr(self.data, key.removeprefix("data.")) if key in PATH_KEYS else None
            values[key] = whole or value
        values |= changes or {}
        words = ["raydebias", *start, "--data", self.data.source, *flags]
        for key in values:
            words += ["--set", f"{key}={values[key]}"]
        return shlex.join(words)
