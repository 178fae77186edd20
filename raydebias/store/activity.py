"""Whose search a folder holds, whether it runs, what it has used and said, and how another process stops it."""

import contextlib
import getpass
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import ValidationError

from raydebias.errors import InputError, LeaseLostError, StoppedError
from raydebias.progress import LINE_SECONDS, log
from raydebias.store import cache, layout
from raydebias.store.folder import Folder
from raydebias.store.records import Stored

OWNER_VARIABLE = "RAYDEBIAS_USER"
BEAT_SECONDS = 2.0
SILENT_SECONDS = 60  # A search that has given no sign of life for this long was killed.
SETTLING_SECONDS = {False: 0.05, True: 1.0}  # On a disk, and in a bucket. Of two claims within it, the later stands.
JOINED = "searches"  # In the cache: the folders of the searches that joined a cluster from this machine.


class Activity(Stored):
    owner: str
    started: float
    state: Literal["running", "stopped", "failed", "ended"] = "ended"  # Of its latest command.
    seen: float = 0
    progress: str = ""
    node_hours: float = 0
    dollars: float | None = None  # Where the nodes state their prices.

    @property
    def alive(self) -> bool:
        return self.state == "running" and time.time() < self.seen + SILENT_SECONDS


def user() -> str:
    try:
        return os.environ.get(OWNER_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return str(os.getuid())


def read_activity(out: Folder) -> Activity | None:
    record = out.read_json(layout.ACTIVITY)
    try:
        return Activity.model_validate(record) if record else None
    except ValidationError:
        raise InputError(f"{out}/{layout.ACTIVITY} is damaged. Delete it: it holds no results.") from None


def default_root() -> Folder:
    return Folder.at(os.environ.get("RAYDEBIAS_OUT") or "runs")


def own_folder(name: str) -> Folder:
    """A search's default folder. Where that is someone else's, the user's name is added."""
    usual = default_root() / name
    own = default_root() / f"{name}-{layout.slug(user())}"
    activity = read_activity(usual)
    is_taken = activity is not None and activity.owner != user()
    return own if is_taken or own.exists(layout.ACTIVITY) else usual


def claim(out: Folder) -> Activity:
    """The folder's record. One that had no owner is now the user's, unless someone else was quicker."""
    activity = read_activity(out)
    if activity:
        return activity
    out.write_json(layout.ACTIVITY, Activity(owner=user(), started=time.time()).model_dump())
    time.sleep(SETTLING_SECONDS[out.remote])
    return Activity(**out.read_json(layout.ACTIVITY))


def check_owner(out: Folder) -> None:
    activity = read_activity(out)
    if activity and activity.owner != user():
        raise InputError(
            f"The search in {out} belongs to {activity.owner}, and you are {user()}. For one of your own, use another "
            f"--out. To go on with that one, set {OWNER_VARIABLE} to its owner's name."
        )


def note_joined(out: Folder) -> None:
    Folder.at(cache.cache_root() / JOINED).write_json(cache.digest(out.location), out.location)


def joined_folders() -> list[Folder]:
    noted = Folder.at(cache.cache_root() / JOINED)
    return [Folder(noted.read_json(name)) for name in noted.files() if not name.endswith(cache.PARTIAL)]


@dataclass(frozen=True)
class Usage:
    """What a command had used at `since`, and the rates from then on."""

    node_hours: float = 0
    dollars: float = 0
    nodes: float = 1
    price: float | None = None  # For an hour of those nodes.
    since: float = field(default_factory=time.monotonic)

    def now(self) -> "Usage":
        now = time.monotonic()
        hours = (now - self.since) / 3600
        dollars = self.dollars + hours * (self.price or 0)
        return replace(self, node_hours=self.node_hours + hours * self.nodes, dollars=dollars, since=now)

    def reaches(self, dollars: float) -> float:
        """When, on the monotonic clock."""
        return self.since + 3600 * (dollars - self.dollars) / self.price if self.price else math.inf


class Running:
    """A search that this process runs. A thread keeps its record and its log up, however long an epoch takes."""

    def __init__(self, out: Folder) -> None:
        self.out = out
        self.usage = Usage()
        self._before = claim(out)
        self._progress = ""
        self._progress_logged = -math.inf
        self._lines = [(out.read(layout.SEARCH_LOG) or b"").decode(errors="replace")]
        self._lines_written = 1
        self._stopped_by: str | None = None

    def check(self) -> None:
        if self._stopped_by:
            raise StoppedError(f"{self._stopped_by} stopped the search in {self.out}. The same command resumes it.")

    def say(self, text: str) -> None:
        self._lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())}  {text}\n")

    def hear(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is None:
            if record.levelno >= logging.INFO:
                self.say(record.getMessage())
        elif str(progress) != self._progress:
            self._progress = str(progress)
            if time.monotonic() > self._progress_logged + LINE_SECONDS or progress.done == progress.total:
                self._progress_logged = time.monotonic()
                self.say(self._progress)

    def publish(self, state: str) -> None:
        """The log goes first, so that whoever follows it has all of it once the search has ended."""
        count = len(self._lines)
        if count > self._lines_written:
            self.out.write(layout.SEARCH_LOG, "".join(self._lines[:count]).encode(errors="replace"))
            self._lines_written = count
        usage = self.usage.now()
        before = self._before
        record = before.model_dump() | {"state": state, "seen": time.time(), "progress": self._progress}
        record["node_hours"] = before.node_hours + usage.node_hours
        if usage.price:
            record["dollars"] = (before.dollars or 0) + usage.dollars
        elif usage.dollars:  # A node with no price has joined.
            record["dollars"] = None
        self.out.write_json(layout.ACTIVITY, record)

    def beat(self, ended: threading.Event) -> None:
        while not ended.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError, LeaseLostError):  # The search meets the fault too, and names it.
                self._stopped_by = self.out.read_json(layout.STOP)
                self.publish("running")


@contextlib.contextmanager
def running(out: Folder) -> Iterator[Running]:
    """For a folder that is locked."""
    check_owner(out)
    search = Running(out)
    out.remove(layout.STOP)
    search.say(f"Started by {user()}. Times are in UTC.")
    search.publish("running")
    ended = threading.Event()
    thread = threading.Thread(target=search.beat, args=(ended,), daemon=True)
    thread.start()
    state = "ended"
    try:
        with _heard_by(search):
            yield search
    except BaseException as error:
        state = "stopped" if isinstance(error, StoppedError | KeyboardInterrupt) else "failed"
        search.say(str(error) or "Interrupted.")
        raise
    finally:
        ended.set()
        thread.join()
        with contextlib.suppress(OSError, LeaseLostError):
            search.publish(state)


@contextlib.contextmanager
def _heard_by(search: Running) -> Iterator[None]:
    """It hears all that this thread logs, and the program's own handlers get no more than before."""
    own_level = log.level
    least = log.getEffectiveLevel()
    thread = threading.get_ident()

    def hear(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            search.hear(record)
        return record.levelno >= least

    log.setLevel(logging.DEBUG)
    log.addFilter(hear)
    try:
        yield
    finally:
        log.removeFilter(hear)
        log.setLevel(own_level)
