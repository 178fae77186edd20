"""Gives each trial and final run a TensorBoard run, under columns that can be compared."""

from typing import Any

from raydebias.config.ranges import Tree, corners, describe, flatten
from raydebias.learners.base import EpochResult
from raydebias.learners.registry import find_learner
from raydebias.methods.parts.mixing import Mixing
from raydebias.search.listener import Listener
from raydebias.store import layout
from raydebias.store.board import COLUMNS_FILE, DEFAULT_COLUMNS, BoardRun
from raydebias.store.locked_output import LockedOutput
from raydebias.store.manifest import Manifest, StudyEntry
from raydebias.store.rows import in_effect
from raydebias.store.tables import TEST_SCORES, Row
from raydebias.trials.job import Trial

MEAN_MIXING = "mixing.mean"  # One column for the distribution, whatever its kind.
CANDIDATE = ("proxy", "eta", "penalty")
TEST_TAGS = {name: name.replace("_", "/", 1) for name in TEST_SCORES}
# Parallel coordinates draw only the runs that have every shown column, so all runs have the first five.
METRICS = [
    *("objective", "validation/accuracy", "run/pruned", "run/final", "run/seconds"),
    *TEST_TAGS.values(),
    *("validation/hard_accuracy", "validation/easy_accuracy", "train/loss"),
]


class Boards(Listener):
    def __init__(self, locked: LockedOutput, manifest: Manifest) -> None:
        super().__init__(locked, manifest)
        self._folder = locked.local / layout.TENSORBOARD
        self._running: dict[str, tuple[BoardRun, StudyEntry]] = {}
        self._changed: set[BoardRun] = set()
        # The method with most searched parameters gives the default columns, so that its runs have them all.
        self._entries = sorted(manifest.studies.values(), key=lambda entry: -len(entry.searched))
        self._name_columns()

    def _name_columns(self) -> None:
        values: dict[str, set[Any]] = {}
        for entry in self._entries:
            for config in corners(entry.settings["methods"][entry.label]):
                for key, value in _columns(entry, config).items():
                    values.setdefault(key, set()).add(value)
        # These columns are in no space. A number stands for any number, and None for any text.
        if any(key.startswith("mixing.") for key in values):
            values[MEAN_MIXING] = {0.0}
        if "heads" in values["method"]:
            values |= {
                "candidate.proxy": {None},
                "candidate.eta": {0.0},
                "candidate.penalty": {0.0},
            }
        board = BoardRun(self._folder, COLUMNS_FILE)
        board.columns(values, _first_columns(self._entries[0]), METRICS)
        self._changed.add(board)

    def _title(self, entry: StudyEntry, run: str) -> str:
        """HParams draws only its first page of runs, by title. So those with the default columns must sort first."""
        labels = list(dict.fromkeys(each.label for each in self._entries))
        words = [f"{labels.index(entry.label) + 1}.", *map(describe, entry.cell.values()), entry.label]
        return " ".join([*words, run.rpartition("/")[2]])

    def begin(self, trial: Trial, entry: StudyEntry) -> None:
        board = BoardRun(self._folder / trial.name)
        self._running[trial.name] = board, entry
        columns = _columns(entry, trial.spec.params | {"train": trial.spec.train.model_dump()})
        mixing = getattr(find_learner(trial.spec.method).Config(**trial.spec.params), "mixing", None)
        if isinstance(mixing, Mixing) and "mixing.kind" in columns:
            columns[MEAN_MIXING] = mixing.mean
        board.parameters(columns, self._title(entry, trial.name))
        board.scalars({"run/pruned": 0, "run/final": trial.is_final}, 0)
        self._changed.add(board)

    def epoch(self, trial: Trial, epoch: EpochResult) -> None:
        board, entry = self._running[trial.name]
        board.scalars({"objective": epoch.objective, "run/seconds": epoch.seconds} | epoch.metrics, epoch.number)
        for step, values in enumerate(epoch.stage_curves, 1):
            board.scalars(values, step)
        if not trial.is_final:
            self._show_candidates(trial, entry, epoch)
        if epoch.picture:
            board.picture("mixed pairs: image, partner, mixture", epoch.picture, epoch.number)
        self._changed.add(board)
        if trial.is_final and epoch.number == trial.spec.train.epochs:  # Its worker records the result next.
            self._mirror(board)

    def _show_candidates(self, trial: Trial, entry: StudyEntry, epoch: EpochResult) -> None:
        """Those that make up the trial's model get a run each."""
        for number, candidate in enumerate(epoch.candidates):
            if candidate["chosen"]:
                name = f"{trial.name}-candidate-{number}"
                board = BoardRun(self._folder / name)
                board.parameters(
                    _columns(entry, {"candidate": {key: candidate[key] for key in CANDIDATE}}), self._title(entry, name)
                )
                board.scalars({"objective": candidate["objective"]}, epoch.number)
                board.end(failed=False)
                self._mirror(board)

    def end(self, trial: Trial, state: str, result: Row) -> None:
        board, _ = self._running.pop(trial.name)
        if state != "suspended":
            scores = {tag: result[name] for name, tag in TEST_TAGS.items() if result.get(name) is not None}
            board.scalars(scores | {"run/pruned": state == "pruned"}, trial.spec.train.epochs)
            board.end(state == "failed")
        self._mirror(board)

    def flush(self) -> None:
        """Bring a bucket up to date."""
        for board in list(self._changed):
            self._mirror(board)

    def _mirror(self, board: BoardRun) -> None:
        """A run that counts as finished is never repeated, so its curves must reach the bucket first."""
        self.locked.mirror(board.path)
        self._changed.discard(board)


def _columns(entry: StudyEntry, config: Tree) -> Tree:
    used = flatten(in_effect(entry.method, config))
    columns = {key: describe(value) if isinstance(value, list) else value for key, value in used.items()}
    columns = {"label": entry.label, "method": entry.method} | entry.cell | columns
    return {key: value for key, value in columns.items() if value is not None}


def _first_columns(entry: StudyEntry) -> list[str]:
    keys = [MEAN_MIXING if key.startswith("mixing.") else key for key in entry.searched]
    keys.sort(key=lambda key: key.startswith("train."))
    usual = ["label", *entry.cell, "method", "train.lr", "train.weight_decay", "train.epochs"]
    return list(dict.fromkeys([*keys, *usual]))[:DEFAULT_COLUMNS]
