"""Notes and live progress on standard error."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator

import rich.progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from raydebias.progress import LINE_SECONDS, Progress, log


class _Display(logging.Handler):
    """One task at a time: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, bar: rich.progress.Progress) -> None:
        super().__init__()
        self.bar = bar
        self._previous: Progress | None = None
        self._last_line = ""
        self._last_line_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is not None:
            self._show(progress)
        elif record.levelno >= logging.INFO:
            self._print(record.getMessage())

    def _show(self, progress: Progress) -> None:
        task = self._task_for(progress)
        self.bar.update(task.id, completed=progress.done, total=progress.total)
        if progress.seconds_left is None:
            progress = dataclasses.replace(progress, seconds_left=task.time_remaining)
        line = str(progress)
        if self.bar.console.is_interactive:
            # A finished bar goes, so that the results start on a line of their own.
            self.bar.update(task.id, description=line, visible=progress.done < progress.total, refresh=True)
        elif line != self._last_line:
            self._print_if_due(line, progress)

    def _print_if_due(self, line: str, progress: Progress) -> None:
        now = time.monotonic()
        if now - self._last_line_at > LINE_SECONDS or progress.done == progress.total:
            self._print(line)
            self._last_line = line
            self._last_line_at = now

    def _task_for(self, progress: Progress) -> rich.progress.Task:
        """A new one where another task has begun, so that the old one's pace does not count."""
        previous = self._previous
        self._previous = progress
        if previous is None or previous.task != progress.task or previous.done > progress.done:
            for old in self.bar.task_ids:
                self.bar.remove_task(old)
            self.bar.add_task(progress.task, total=progress.total)
        return self.bar.tasks[0]

    def _print(self, text: str) -> None:
        self.bar.console.print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        console=console,
        transient=True,
        auto_refresh=False,
        speed_estimate_period=math.inf,  # One chunk of images can take minutes.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display = _Display(bar)
    log.addHandler(display)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        with bar if console.is_interactive else contextlib.nullcontext():
            yield
    finally:
        log.removeHandler(display)
