"""A unit of work for one worker group, and what it reports back."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Literal

from raydebias.config.plan import RunSpec
from raydebias.learners.base import EpochResult, Round
from raydebias.selection.pruning import Rungs
from raydebias.store import layout
from raydebias.store.findings import Cue
from raydebias.store.folder import Folder

KEPT_MODELS = 3  # Of a study's best trials.
ALWAYS = -1.0  # As `keep_above`: the trial is never pruned, and its model is saved however it scores.


@dataclass(frozen=True)
class Job:
    kind: Literal["proxy", "trial", "final", "batch"]
    name: str  # Its folder under checkpoints/, tensorboard/ and the models' folders.
    spec: RunSpec
    dataset: str  # The prepared data's name in each machine's cache.
    features: str  # The same for its frozen features, or again the data where nothing reads any.
    proxy: str
    out: Folder
    keep_above: float | None = None  # A trial saves its model only if it scores above this.
    examination: str | None = None  # Its name in the output folder, where one was made.
    cues: tuple[Cue, ...] = ()  # For a proxy's findings. Only the driver can read the images' files.
    trials: dict[int, "Job"] = field(default_factory=dict)  # Of a batch, by their numbers.
    rungs: Rungs | None = None  # The scores of the study's other trials, by which a batch prunes its own.

    @property
    def proxy_folder(self) -> Folder:
        return self.out / layout.PROXIES / self.proxy

    @property
    def checkpoint_folder(self) -> Folder:
        return self.out / layout.CHECKPOINTS / self.name

    @property
    def model_folder(self) -> Folder:
        return self.out / (layout.MODELS if self.kind == "final" else layout.KEPT_TRIALS) / self.name


@dataclass(frozen=True)
class Cause:
    """An exception that survives the way to another process, if need be as its traceback's text alone."""

    error: BaseException
    trace: str

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _arrived, (pickle.dumps(self.error), self.trace)
        except Exception:  # A plug-in's exception may hold anything.
            return _arrived, (b"", self.trace)


def _arrived(pickled: bytes, trace: str) -> Cause:
    try:
        error = pickle.loads(pickled)
    except Exception:  # Its class may not exist here.
        error = RuntimeError(trace.strip().rpartition("\n")[2])
    error.__notes__ = [f"In the worker:\n{trace}"]
    return Cause(error, trace)


@dataclass(frozen=True)
class JobResult:
    """A job's last report. An error is the run's own; a fatal one is the machine's, and ends the search."""

    error: str | None = None
    fatal: bool = False
    log: str = ""  # The traceback, and what the job printed.
    crash: str | None = None  # The exception's type and place, unless the run merely diverged.
    cause: Cause | None = None


Report = EpochResult | Round | JobResult
