"""The table of a search, as plain values that every format renders."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from raydebias.config.ranges import describe, flatten
from raydebias.report.scorecard import thin_groups
from raydebias.selection.folds import ENOUGH_HARD_IMAGES, scoring_folds
from raydebias.store.folder import Folder
from raydebias.store.manifest import DatasetSummary, ProxySummary, StudyEntry
from raydebias.store.output import Output, existing_manifest
from raydebias.store.rows import ResultRow, StudyRow, TrialRow
from raydebias.store.tables import Row

BIAS_MARK, COLLAPSE_MARK, FAILURE_MARK = "†", "‡", "§"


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

    def values(self, column: str) -> list[float]:
        return [value for row in self.finals if (value := row.column(column)) is not None]

    def mean(self, column: str) -> float | None:
        return fmean(values) if (values := self.values(column)) else None

    def spread(self, column: str) -> float | None:
        return stdev(values) if len(values := self.values(column)) > 1 else None

    @property
    def marks(self) -> str:
        collapsed = 1 in self.values("predicted_classes")
        failed = any(row.error for row in self.finals)
        return COLLAPSE_MARK * collapsed + FAILURE_MARK * failed

    def text(self, column: str) -> str:
        mean, spread = self.mean(column), self.spread(column)
        if mean is None:
            attempts: Sequence[StudyRow] = self.finals or self.trials
            return "failed" if attempts and all(row.error for row in attempts) else "–"
        text = f"{100 * mean:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")
        seeds = len(self.values(column))
        return f"{text}{self.marks}" + (f" (n={seeds})" if seeds < self.study.final_seeds else "")

    @property
    def winning_parameters(self) -> dict[str, Any]:
        config = flatten(self.study.winner.config if self.study.winner else {})
        return {key: config[key] for key in self.study.searched if key in config}

    @property
    def winning_text(self) -> str:
        values = {
            key: f"{v:.3g}" if isinstance(v, float) else describe(v) for key, v in self.winning_parameters.items()
        }
        return " ".join(f"{key}={value}" for key, value in values.items()) or "fixed"


class Summary:
    def __init__(self, output: Output) -> None:
        self.out = Folder.at(output.path)
        self.manifest = existing_manifest(self.out)
        keys = list(self.manifest.space["matrix"])
        self.entries = [Entry(name, study, [], []) for name, study in self.manifest.studies.items()]
        found = {_identity(entry.label, entry.study.cell, keys): entry for entry in self.entries}
        for row in output.trials:
            if row["state"] != "candidate" and (entry := found.get(_identity(row["label"], row, keys))):
                entry.trials.append(TrialRow(**row))
        for row in output.results:
            if entry := found.get(_identity(row["label"], row, keys)):
                entry.finals.append(ResultRow(**row))
        self.labels = list(dict.fromkeys(entry.label for entry in self.entries))
        self.cells = list(dict.fromkeys(entry.cell for entry in self.entries))
        self.objective: str = self.manifest.objective
        # The columns by which the data's own papers compare methods.
        self.metrics = list(dict.fromkeys(name for info in self.manifest.datasets.values() for name in info.metrics))

    def dataset(self, entry: Entry) -> DatasetSummary:
        return self.manifest.datasets[entry.study.fingerprint]

    def table(self, column: str = "test_accuracy") -> list[list[str]]:
        """A header, then a row for each method with a cell for each matrix cell."""
        found = {(entry.label, entry.cell): entry for entry in self.entries}
        marked = {entry.label for entry in self.entries if entry.study.reads_bias}
        rows = [["method", *(cell.removeprefix("data.") or column.replace("_", " ") for cell in self.cells)]]
        for label in self.labels:
            texts = [found[label, cell].text(column) if (label, cell) in found else "" for cell in self.cells]
            rows.append([label + BIAS_MARK * (label in marked), *texts])
        return rows

    def caption(self, column: str = "test_accuracy") -> str:
        name = column.replace("_", " ").capitalize()
        if self.manifest.command == "train":
            return f"{name} (%) of one run."
        seeds = _span([entry.study.final_seeds for entry in self.entries], "fresh seed")
        budget = _span([entry.ended for entry in self.entries if entry.ended] or [0], "trial")
        return (
            f"{name} (%): mean ± standard deviation over {seeds}. "
            f"Each winner was picked from {budget} by the {self.objective} objective."
        )

    def legend(self) -> list[str]:
        marks = "".join(entry.marks for entry in self.entries)
        reads_bias = any(entry.study.reads_bias for entry in self.entries)
        return [
            f"{BIAS_MARK} Reads bias labels in training." if reads_bias else "No method read bias labels in training.",
            *[f"{COLLAPSE_MARK} A model predicts one class for every image."] * (COLLAPSE_MARK in marks),
            *[f"{FAILURE_MARK} A final run failed, and is left out."] * (FAILURE_MARK in marks),
        ]

    def group_warnings(self, entry: Entry) -> list[str]:
        """Where the test set has too few images of a class and bias value for the figures by group to hold."""
        info = self.dataset(entry)
        groups: list[list[int]] = next((row.test_groups for row in entry.finals if row.test_groups), [])
        classes, values = info.classes, info.bias_values
        sizes = {(classes[label], values[bias] if bias >= 0 else None): size for label, bias, size, _ in groups}
        return thin_groups(sizes, classes, values) if any(value for _, value in sizes) else []

    def warnings(self) -> list[str]:
        if self.manifest.command == "train":  # A search says this in its verdict.
            return self.group_warnings(self.entries[0])
        if self.objective != "blind":
            return []
        gce = [(entry, proxy) for entry in self.entries if (proxy := entry.study.proxy_summary) and not proxy.proxies]
        found = {f" at {entry.cell}" if entry.cell else "": (proxy, _scored(entry, proxy)) for entry, proxy in gce}
        few = [f"{count}{at}" for at, (proxy, count) in found.items() if proxy.evidence and count < ENOUGH_HARD_IMAGES]
        noisy = f"Few of the scoring images contradict the shortcut ({'; '.join(few)}), so the pick is noisy."
        return [noisy] * bool(few) + [
            f"The proxy shows {'a weak' if proxy.evidence else 'no'} sign of a shortcut{at}, "
            f"so {1 - proxy.evidence:.0%} of the blind objective is plain accuracy."
            for at, (proxy, _) in found.items()
            if proxy.evidence < 1
        ]


def _scored(entry: Entry, proxy: ProxySummary) -> int:
    """About how many hard images score a trial."""
    spec = entry.study.proxy_spec
    if folds := scoring_folds(spec, proxy.hard_train, proxy.hard_val, proxy.evidence):
        return (proxy.hard_train + proxy.hard_val) * folds // spec.cv_folds
    return proxy.hard_val


def _identity(label: str, values: Row, keys: list[str]) -> tuple[str, ...]:
    return label, *(describe(values.get(key)).lower() for key in keys)


def _span(counts: list[int], noun: str) -> str:
    numbers = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{numbers} {noun}{'s' * (numbers != '1')}"
