"""A unit of work for one worker group, and what it reports back."""

import contextlib
import errno
import io
import math
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

import torch

from raydebias.config.plan import RunSpec
from raydebias.errors import InputError, LeaseLostError, RunError
from raydebias.images.dataset import Dataset
from raydebias.learners.base import EpochResult, Round
from raydebias.selection.pruning import Rungs, can_be_pruned
from raydebias.store import layout
from raydebias.store.findings import Cue
from raydebias.store.folder import Folder

KEPT_MODELS = 3  # Of a study's best trials.
KEPT_CHARACTERS = 2**16
SHOWN_FRAMES = 5
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Trial:
    """One set of values to train with: a study's trial, a final run, or what a proxy goes by."""

    name: str  # Its folder under tensorboard/ and the models' folders.
    spec: RunSpec
    is_final: bool = False
    is_default: bool = False  # The winner is measured against it, so it runs to its end and its model is saved.

    def is_behind(self, rungs: Rungs, epoch: EpochResult) -> bool:
        """Whether to prune it. The epoch's score is among the rungs' already."""
        train = self.spec.train
        prunable = not self.is_default and can_be_pruned(train.model_dump())
        return prunable and rungs.should_stop(epoch.number, train.epochs, epoch.objective)


@dataclass(frozen=True)
class Job:
    kind: Literal["proxy", "trial", "final"]
    name: str  # Its folder under checkpoints/.
    trials: dict[int, Trial]  # One, or several of a study that train together. By their numbers in it.
    dataset: Dataset
    test: Dataset | None  # Only a final run is given the test images.
    proxy: str
    out: Folder
    examination: str | None = None  # Its name in the output folder, where one was made.
    cues: tuple[Cue, ...] = ()  # For a proxy's findings. Only the driver can read the images' files.
    keep_above: float = -math.inf  # A trial's model is saved only if it scores above this.
    # The study's other scores, by which several trials prune each other. The search itself stops a job of one.
    rungs: Rungs | None = None

    @property
    def spec(self) -> RunSpec:
        """Its trials differ only in `train` and `params`."""
        return next(iter(self.trials.values())).spec

    @property
    def proxy_folder(self) -> Folder:
        return self.out / layout.PROXIES / self.proxy

    def model_folder(self, trial: Trial) -> Folder:
        return self.out / (layout.MODELS if trial.is_final else layout.KEPT_TRIALS) / trial.name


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


Report = Round | JobResult


class Printed:
    """The end of what a job prints, which also goes where it would have gone."""

    def __init__(self) -> None:
        self.text = ""

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        out = _Copying(sys.stdout, self)
        err = _Copying(sys.stderr, self)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield


class _Copying:
    def __init__(self, stream: TextIO | None, printed: Printed) -> None:
        self._stream = stream or io.StringIO()
        self._printed = printed

    def write(self, text: str) -> int:
        self._printed.text = (self._printed.text + text)[-KEPT_CHARACTERS:]
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def failure(error: Exception, printed: str = "") -> JobResult:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<frozen"))]
    message = _message(error)
    for frame in own[-SHOWN_FRAMES:]:
        message += f"\n  {frame.filename}:{frame.lineno}, in {frame.name}: {frame.line or ''}".rstrip(": ")
    # A file that a plug-in cannot find is its own fault, and a full disk the machine's.
    of_machine = isinstance(error, OSError) and (not own or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO))
    # After an accelerator's error, every later job in this process would fail too.
    fatal = of_machine or isinstance(error, InputError | LeaseLostError | torch.AcceleratorError)
    crash = None
    if frames and not isinstance(error, RunError):
        place = (own or frames)[-1]
        crash = f"{type(error).__name__} {place.filename}:{place.lineno}"
    trace = "".join(traceback.format_exception(error))
    log = f"{trace}\nIt had printed:\n{printed}" if printed else trace
    return JobResult(message, fatal, log, crash, Cause(error, trace))


def _message(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "The GPU ran out of memory. Lower train.batch_size, and raise train.accumulate to keep a step's size."
    if isinstance(error, RunError | InputError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"
