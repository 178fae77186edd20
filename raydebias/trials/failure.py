"""What a failed job tells the driver: a message with the user's own lines, a log, and the exception."""

import contextlib
import errno
import io
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from raydebias.errors import InputError, LeaseLostError, RunError
from raydebias.trials.job import Cause, JobResult

KEPT_CHARACTERS = 2**16
SHOWN_FRAMES = 5
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")), str(Path(__file__).parents[1]))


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
