"""Notes and progress travel through `logging`, so that library calls never print."""

import logging
import time
from dataclasses import dataclass

log = logging.getLogger("raydebias")
log.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""
    seconds_left: float | None = None


def advance(progress: Progress) -> None:
    log.debug("%s: %d of %d", progress.task, progress.done, progress.total, extra={"progress": progress})


class Meter:
    """Reports a task whose items take about equally long. One that ends within `quiet_seconds` is never shown."""

    def __init__(self, task: str, total: int, quiet_seconds: float = 0) -> None:
        self.task = task
        self.total = total
        self.done = 0
        self._started = time.monotonic()
        self._shown_from = self._due = self._started + quiet_seconds

    def add(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if now >= (self._shown_from if self.done == self.total else self._due):
            left = (now - self._started) * (self.total / self.done - 1)
            advance(Progress(self.task, self.done, self.total, seconds_left=left))
            self._due = now + 0.2
