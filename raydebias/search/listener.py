"""The contract of a tracker, which follows a search's trials and final runs as they go."""

from abc import ABC, abstractmethod

from raydebias.learners.base import EpochResult
from raydebias.store.locked_output import LockedOutput
from raydebias.store.output import Manifest, StudyEntry
from raydebias.store.tables import Row
from raydebias.trials.job import Trial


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
