"""The table of a search, as plain values that every format renders."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from raydebias.config.document import BENCHMARKS
from raydebias.config.ranges import describe, flatten
from raydebias.examine.folds import ENOUGH_CONFLICTS, FEWEST_CONFLICTS, scoring_folds
from raydebias.maths.scorecard import Scorecard
from raydebias.report.scorecard import thin_groups
from raydebias.store.folder import Folder
from raydebias.store.output import DatasetSummary, Output, StudyEntry, existing_manifest
from raydebias.store.tables import ResultRow, Row, StudyRow, TrialRow, in_effect
from raydebias.wording.effects import short_value
from raydebias.wording.findings import describe_few_conflicts, describe_weak_evidence

BIAS_MARK = "†"
COLLAPSE_MARK = "‡"
FAILURE_MARK = "§"
BALANCED = "test_class_balanced_accuracy"  # It follows from `test_groups`.
_MEANINGS = {
    "test_hard_accuracy": "Test accuracy on the images that seem to contradict the shortcut",
    BALANCED: "Test accuracy with every class counting the same",
}


@dataclass(frozen=True)
class Entry:
    """One study: its entry in study.json, its trials, and its final runs."""

    name: str
    study: StudyEntry
    trials: list[TrialRow]
    finals: list[ResultRow]

    @property
    def label(self) -> str:
        return self.study.label

    @property
    def cell(self) -> str:
        return ", ".join(f"{key}={describe(value)}" for key, value in self.study.cell.items())

    @property
    def ended(self) -> int:
        """Its trials so far."""
        return sum(row.state != "running" for row in self.trials)

    @property
    def is_spared(self) -> bool:
        """Whether it got no trials, since another method would be recommended whatever they gave."""
        return not self.study.budget and not self.study.winner

    @property
    def scorecards(self) -> list[Scorecard]:
        return [Scorecard.stored(row.test_groups) for row in self.finals if row.test_groups]

    def values(self, column: str) -> list[float]:
        if column == BALANCED:
            return [card.by_class.group_mean for card in self.scorecards]
        return [row.column(column) for row in self.finals if row.column(column) is not None]

    def mean(self, column: str) -> float | None:
        values = self.values(column)
        return fmean(values) if values else None

    def spread(self, column: str) -> float | None:
        values = self.values(column)
        return stdev(values) if len(values) > 1 else None

    @property
    def marks(self) -> str:
        marks = ""
        if 1 in self.values("predicted_classes"):
            marks += COLLAPSE_MARK
        if any(row.error for row in self.finals):
            marks += FAILURE_MARK
        return marks

    def text(self, column: str) -> str:
        mean = self.mean(column)
        if self.is_spared:
            return "not searched"
        if mean is None:
            attempts: Sequence[StudyRow] = self.finals or self.trials
            return "failed" if attempts and all(row.error for row in attempts) else "–"
        text = f"{100 * mean:.1f}"
        spread = self.spread(column)
        if spread is not None:
            text += f" ± {100 * spread:.1f}"
        text += self.marks
        seeds = len(self.values(column))
        if seeds < self.study.final_seeds:
            text += f" (n={seeds})"
        return text

    @property
    def winning_parameters(self) -> dict[str, Any]:
        config = flatten(in_effect(self.study.method, self.study.winner.config if self.study.winner else {}))
        return {key: config[key] for key in self.study.searched if key in config}

    @property
    def ties(self) -> int:
        """How many other trials have the winner's score."""
        winner = self.study.winner
        if winner is None or winner.objective is None:
            return 0
        others = [row for row in self.trials if row.state == "complete" and row.number != winner.number]
        return sum(math.isclose(row.objective or 0, winner.objective) for row in others)

    @property
    def winner_text(self) -> str:
        winner = self.study.winner
        assert winner is not None
        text = f"trial {winner.number}, objective {winner.objective:.3f}"
        if winner.number == 0 and any((row.objective or 0) > (winner.objective or 0) for row in self.trials):
            return f"{text}, which no trial clearly beat"
        return f"{text}, one of {self.ties + 1} that tie" if self.ties else text

    @property
    def winning_text(self) -> str:
        return " ".join(f"{key}={short_value(value, 3)}" for key, value in self.winning_parameters.items()) or "fixed"


class Summary:
    def __init__(self, output: Output) -> None:
        self.out = Folder.at(output.path)
        self.manifest = existing_manifest(self.out)
        keys = list(self.manifest.space["matrix"])
        self.entries = [Entry(name, study, [], []) for name, study in self.manifest.studies.items()]
        found = {_identity(entry.label, entry.study.cell, keys): entry for entry in self.entries}
        for row in output.trials:
            entry = found.get(_identity(row["label"], row, keys))
            if entry and row["state"] != "candidate":
                # A stored row may hold values that its trial did not use.
                entry.trials.append(TrialRow(**in_effect(entry.study.method, row)))
        for row in output.results:
            entry = found.get(_identity(row["label"], row, keys))
            if entry:
                entry.finals.append(ResultRow(**row))
        self.labels = list(dict.fromkeys(entry.label for entry in self.entries))
        self.cells = list(dict.fromkeys(entry.cell for entry in self.entries))
        self.objective: str = self.manifest.objective
        # The columns by which the data's own papers compare methods.
        self.metrics = list(dict.fromkeys(name for info in self.manifest.datasets.values() for name in info.metrics))
        is_own = any(entry.study.settings["data"]["source"] not in BENCHMARKS for entry in self.entries)
        if is_own and self.manifest.command == "tune" and self.metrics == ["test_accuracy"]:
            self.metrics = [*self._measure_of_verdicts(), *self.metrics]

    def _measure_of_verdicts(self) -> list[str]:
        """It leads, since plain accuracy on test images that share the shortcut favours ERM."""
        entry = next((entry for entry in self.entries if entry.values("test_accuracy")), None)
        if entry is None:
            return []
        if any(card.knows_bias for card in entry.scorecards):
            return ["test_group_mean_accuracy"]
        findings = entry.study.findings
        if findings and findings.evidence and not entry.study.model.ignores and entry.values("test_hard_accuracy"):
            return ["test_hard_accuracy"]
        return [BALANCED] if entry.scorecards else []

    def dataset(self, entry: Entry) -> DatasetSummary:
        return self.manifest.datasets[entry.study.fingerprint]

    def table(self, column: str = "test_accuracy") -> list[list[str]]:
        """A header, then a row for each method with a cell for each matrix cell."""
        found = {(entry.label, entry.cell): entry for entry in self.entries}
        marked = {entry.label for entry in self.entries if entry.study.reads_bias}
        rows = [["method", *(cell.removeprefix("data.") or column.replace("_", " ") for cell in self.cells)]]
        for label in self.labels:
            texts = [found[label, cell].text(column) if (label, cell) in found else "" for cell in self.cells]
            name = label + BIAS_MARK if label in marked else label
            rows.append([name, *texts])
        return rows

    def caption(self, column: str = "test_accuracy") -> str:
        name = _MEANINGS.get(column, column.replace("_", " ").capitalize())
        if self.manifest.command == "train":
            return f"{name} (%) of one run."
        runs = [len(entry.values(column)) for entry in self.entries if entry.study.seeded]
        seeded = [count for count in runs if count]
        several = [count for count in seeded if count > 1]
        caption = f"{name} (%)."
        if seeded and not several:
            caption = f"{name} (%), from one fresh seed."
        elif several:
            caption = (
                f"{name} (%). A row with ± has the mean and standard deviation over {_span(several, 'fresh seed')}."
            )
        for label in dict.fromkeys(entry.label for entry in self.entries if entry.finals and not entry.study.seeded):
            caption += f" {label} has no seed, and runs once."
        budget = _span([entry.ended for entry in self.entries if entry.ended] or [0], "trial")
        return f"{caption} Each winner is the best of {budget} by the {self.objective} objective."

    def legend(self) -> list[str]:
        return legend_of(self.entries)

    def group_warnings(self, entry: Entry) -> list[str]:
        """Where the test set has too few images of a class and bias value for the figures by group to hold."""
        info = self.dataset(entry)
        expected = itertools.product(range(len(info.classes)), range(len(info.bias_values)))
        return thin_groups(entry.scorecards[0], info.classes, info.bias_values, expected) if entry.scorecards else []

    def warnings(self) -> list[str]:
        if self.manifest.command == "train":  # A search says this in its verdict.
            return self.group_warnings(self.entries[0])
        if self.objective != "blind":
            return []
        cells = {entry.cell: entry.study for entry in self.entries}
        return [warning for cell, study in cells.items() for warning in _score_warnings(cell, study)]


def legend_of(entries: Sequence[Entry]) -> list[str]:
    lines = ["No method read bias labels in training."]
    if any(entry.study.reads_bias for entry in entries):
        lines = [f"{BIAS_MARK} Reads bias labels in training."]
    marks = "".join(entry.marks for entry in entries)
    if COLLAPSE_MARK in marks:
        lines.append(f"{COLLAPSE_MARK} A model predicts one class for every image.")
    if FAILURE_MARK in marks:
        lines.append(f"{FAILURE_MARK} A final run failed, and is left out.")
    return lines


def _score_warnings(cell: str, study: StudyEntry) -> list[str]:
    """Where the blind score has little to go on."""
    findings = study.findings
    if findings is None:
        return []
    spec = study.proxy_spec
    folds = scoring_folds(spec, findings.train_conflicts, findings.val_conflicts, findings.evidence)
    scoring = findings.conflicts * folds // spec.cv_folds if folds else findings.val_conflicts
    more_folds = folds < spec.cv_folds
    warnings = []
    if findings.evidence and scoring < (ENOUGH_CONFLICTS if more_folds else FEWEST_CONFLICTS):
        warnings.append(describe_few_conflicts(cell, scoring, more_folds))
    if findings.evidence < 1:
        warnings.append(describe_weak_evidence(cell, findings.evidence))
    return warnings


def _identity(label: str, values: Row, keys: list[str]) -> tuple[str, ...]:
    return label, *(describe(values.get(key)).lower() for key in keys)


def _span(counts: list[int], noun: str) -> str:
    numbers = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"1 {noun}" if numbers == "1" else f"{numbers} {noun}s"
