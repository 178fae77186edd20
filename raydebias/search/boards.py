"""Gives each trial and final run a TensorBoard run, under columns that can be compared while a search runs.

A run gives its parameters when it starts. Each write opens and closes the file: no thread, and nothing held back at a
crash.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

from raydebias.config.ranges import corners, describe
from raydebias.learners.base import EpochResult
from raydebias.learners.registry import find_learner
from raydebias.methods.parts.mixing import Mixing
from raydebias.search.listener import TEST_TAGS, Listener, columns_of, epoch_scores, last_scores, trial_columns
from raydebias.store import layout
from raydebias.store.locked_output import LockedOutput
from raydebias.store.output import Manifest, StudyEntry
from raydebias.store.tables import Row
from raydebias.trials.job import Trial

COLUMNS_FILE = "events.out.tfevents.0.columns"
DEFAULT_COLUMNS = 5  # HParams shows this many parameters at first, and as many metrics.
MEAN_MIXING = "mixing.mean"  # One column for the distribution, whatever its kind.
CANDIDATE = ("proxy", "eta", "penalty")
# Parallel coordinates draw only the runs that have every shown column, so all runs have the first five.
METRICS = [
    *("objective", "validation/accuracy", "run/pruned", "run/final", "run/seconds"),
    *TEST_TAGS.values(),
    *("validation/hard_accuracy", "validation/easy_accuracy", "train/loss"),
]


class BoardRun:
    def __init__(self, folder: Path, name: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / (name or f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self.path.write_bytes(b"")
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def columns(self, parameters: dict[str, set[Any]], first: Sequence[str], metrics: Sequence[str]) -> None:
        """For all runs. `parameters` has each one's values, or both ends of its range."""
        experiment = api_pb2.Experiment(metric_infos=[{"name": {"tag": tag}} for tag in metrics])
        for name, values in parameters.items():
            # HParams sorts by name, but puts first those that are said to differ.
            info = experiment.hparam_infos.add(name=name, differs=name in first, type=api_pb2.DATA_TYPE_STRING)
            types = set(map(type, values))
            if types <= {int, float}:
                info.type = api_pb2.DATA_TYPE_FLOAT64
            elif types == {bool}:
                info.type = api_pb2.DATA_TYPE_BOOL
            if types in ({str}, {bool}):
                info.domain_discrete.extend(sorted(values))
        self._add_record(metadata.EXPERIMENT_TAG, plugin_data_pb2.HParamsPluginData(experiment=experiment))

    def parameters(self, values: dict[str, Any], name: str) -> None:
        self._add(summary_v2.hparams_pb(values, name))

    def scalars(self, values: dict[str, float], step: int) -> None:
        self._add(Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]), step)

    def picture(self, tag: str, png: bytes, step: int) -> None:
        width = int.from_bytes(png[16:20])
        height = int.from_bytes(png[20:24])
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
        self._add(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def end(self, failed: bool) -> None:
        status = api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS
        info = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time())
        self._add_record(metadata.SESSION_END_INFO_TAG, plugin_data_pb2.HParamsPluginData(session_end_info=info))

    def _add_record(self, tag: str, data: Any) -> None:
        value = Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data), tensor=metadata.NULL_TENSOR)
        self._add(Summary(value=[value]))

    def _add(self, summary: Summary, step: int = 0) -> None:
        self._append(Event(wall_time=time.time(), step=step, summary=summary))

    def _append(self, event: Event) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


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
                for key, value in columns_of(entry, config).items():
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
        columns = trial_columns(trial, entry)
        mixing = getattr(find_learner(trial.spec.method).Config(**trial.spec.params), "mixing", None)
        if isinstance(mixing, Mixing) and "mixing.kind" in columns:
            columns[MEAN_MIXING] = mixing.mean
        board.parameters(columns, self._title(entry, trial.name))
        board.scalars({"run/pruned": 0, "run/final": trial.is_final}, 0)
        self._changed.add(board)

    def epoch(self, trial: Trial, epoch: EpochResult) -> None:
        board, entry = self._running[trial.name]
        board.scalars(epoch_scores(epoch), epoch.number)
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
                    columns_of(entry, {"candidate": {key: candidate[key] for key in CANDIDATE}}),
                    self._title(entry, name),
                )
                board.scalars({"objective": candidate["objective"]}, epoch.number)
                board.end(failed=False)
                self._mirror(board)

    def end(self, trial: Trial, state: str, result: Row) -> None:
        board, _ = self._running.pop(trial.name)
        if state != "suspended":
            board.scalars(last_scores(state, result), trial.spec.train.epochs)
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


def _first_columns(entry: StudyEntry) -> list[str]:
    keys = [MEAN_MIXING if key.startswith("mixing.") else key for key in entry.searched]
    keys.sort(key=lambda key: key.startswith("train."))
    usual = ["label", *entry.cell, "method", "train.lr", "train.weight_decay", "train.epochs"]
    return list(dict.fromkeys([*keys, *usual]))[:DEFAULT_COLUMNS]
