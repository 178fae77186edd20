"""The contract of a tracker, which follows a search's trials and final runs as they go."""

from abc import ABC, abstractmethod

from raydebias.config.ranges import Tree, describe, flatten
from raydebias.learners.base import EpochResult
from raydebias.store.locked_output import LockedOutput
from raydebias.store.output import Manifest, StudyEntry
from raydebias.store.tables import TEST_SCORES, Row, in_effect
from raydebias.trials.job import Trial

TEST_TAGS = {name: name.replace("_", "/", 1) for name in TEST_SCORES}


class Listener(ABC):
    """It lives in the search's own process. A run that resumes begins again, and repeats its epochs."""

    def __init__(self, locked: LockedOutput, manifest: Manifest) -> None:
        self.locked = locked
        self.manifest = manifest

    @abstractmethod
    def begin(self, trial: Trial, entry: StudyEntry) -> None: ...

    @abstractmethod
    def epoch(self, trial: Trial, epoch: EpochResult) -> None: ...

    @abstractmethod
    def end(self, trial: Trial, state: str, result: Row) -> None:
        """`state` is complete, pruned, failed or suspended. `result` is a final run's row of results.csv."""

    def flush(self) -> None:  # noqa: B027
        """Called every few seconds, and when the search ends."""

    def close(self) -> None:  # noqa: B027
        """Called last, however the search ends. Runs may still be open."""


def columns_of(entry: StudyEntry, config: Tree) -> Tree:
    """The settings by which runs are compared: those in use, under their dotted keys."""
    used = flatten(in_effect(entry.method, config))
    columns = {key: describe(value) if isinstance(value, list) else value for key, value in used.items()}
    columns = {"label": entry.label, "method": entry.method} | entry.cell | columns
    return {key: value for key, value in columns.items() if value is not None}


def trial_columns(trial: Trial, entry: StudyEntry) -> Tree:
    return columns_of(entry, trial.spec.params | {"train": trial.spec.train.model_dump()})


def epoch_scores(epoch: EpochResult) -> dict[str, float]:
    return {"objective": epoch.objective, "run/seconds": epoch.seconds} | epoch.metrics


def last_scores(state: str, result: Row) -> dict[str, float]:
    tested = {tag: result[name] for name, tag in TEST_TAGS.items() if result.get(name) is not None}
    return tested | {"run/pruned": float(state == "pruned")}
