"""Notes and live progress on standard error."""

import contextlib
import logging
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from raydebias.progress import Progress, log

# Where output goes to a file, progress is a line this often.
LINE_SECONDS = 10.0


def describe_progress(progress: Progress) -> str:
    parts = [f"{progress.task}: {progress.done}/{progress.total}"]
    if progress.seconds_left is not None and progress.done < progress.total:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts.append(f"about {minutes}m{seconds:02}s left")
    return ", ".join(filter(None, [*parts, progress.detail]))


class _Display(logging.Handler):
    def __init__(self, live: Live) -> None:
        super().__init__()
        self.live = live
        self._last = ("", 0.0)

    def emit(self, record: logging.LogRecord) -> None:
        console, progress = self.live.console, getattr(record, "progress", None)
        if progress is None:
            if record.levelno >= logging.INFO:
                console.print(Text(record.getMessage()), soft_wrap=True)
        elif console.is_terminal:
            bar = ProgressBar(progress.total, progress.done, width=min(console.width, 60))
            self.live.update(Group(Text(describe_progress(progress)), bar), refresh=True)
        elif (line := describe_progress(progress)) != self._last[0] and (
            time.monotonic() - self._last[1] > LINE_SECONDS or progress.done == progress.total
        ):
            console.print(Text(line), soft_wrap=True)
            self._last = (line, time.monotonic())


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    with Live(
        console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        log.addHandler(display := _Display(live))
        log.setLevel(logging.DEBUG)
        log.propagate = False
        try:
            yield
        finally:
            log.removeHandler(display)
