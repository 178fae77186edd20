"""Notes and progress travel through `logging`, so that library calls never print."""

import logging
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
