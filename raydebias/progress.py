"""Notes and progress travel through `logging`, so that library calls never print."""

import logging
import time
from dataclasses import dataclass

log = logging.getLogger("raydebias")
log.addHandler(logging.NullHandler())

# A meter reports at most this often, so that counting single files costs little.
REPORT_SECONDS = 0.2
# Where progress goes to a file, it is a line this often.
LINE_SECONDS = 10.0


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""
    # Where the task has a forecast of its own. Otherwise the display goes by its pace.
    seconds_left: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.task}: {self.done}/{self.total}"]
        if self.seconds_left is not None and self.done < self.total:
            minutes, seconds = divmod(round(self.seconds_left), 60)
            parts.append(f"about {minutes}m{seconds:02}s left")
        if self.detail:
            parts.append(self.detail)
        return ", ".join(parts)


def advance(progress: Progress) -> None:
    log.debug("%s: %d of %d", progress.task, progress.done, progress.total, extra={"progress": progress})


class Meter:
    """Counts a task's items, for whoever shows them. A task that ends within `quiet_seconds` is never reported."""

    def __init__(self, task: str, total: int, quiet_seconds: float = 0) -> None:
        self.task = task
        self.total = total
        self.done = 0
        self._quiet_until = time.monotonic() + quiet_seconds
        self._due = self._quiet_until

    def add(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if now < self._quiet_until:
            return
        if now >= self._due or self.done == self.total:
            advance(Progress(self.task, self.done, self.total))
            self._due = now + REPORT_SECONDS
