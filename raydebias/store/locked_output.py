"""An output folder, held for writing by one process."""

import contextlib
import errno
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from raydebias.errors import InputError, LeaseLostError
from raydebias.progress import log
from raydebias.store import cache, layout
from raydebias.store.folder import Folder, write_whole

RENEW_SECONDS = 3.0
# A lease that stays unchanged this long is dead. Watching it, not its date, needs no agreed clock.
EXPIRY_SECONDS = 20.0


def appendable_folder(out: Folder) -> Path:
    """Where the journal and TensorBoard's files grow. Buckets cannot append, so they get copies."""
    if not out.remote:
        return Path(out.location)
    name = layout.slug(out.name)
    return cache.cache_root() / "mirrors" / f"{name}-{cache.digest(out.location)[:6]}"


@dataclass(frozen=True)
class LockedOutput:
    out: Folder
    local: Path

    def mirror(self, path: Path) -> None:
        """Bring the bucket's copy of a local file up to date."""
        if self.out.remote:
            self.out.write(path.relative_to(self.local).as_posix(), path.read_bytes())


@contextlib.contextmanager
def lock_output(out: Folder) -> Iterator[LockedOutput]:
    local = appendable_folder(out)
    with contextlib.ExitStack() as held:
        try:
            local.mkdir(parents=True, exist_ok=True)
            # The system drops this lock when its holder dies.
            held.enter_context(FileLock(local / layout.LOCK, timeout=0))
            if out.remote:
                out = held.enter_context(Lease(out))
        except Timeout:
            raise InputError(f"Another search is running in {out}. Wait for it, or use another --out.") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(f"Cannot write to {out}: {error.strerror or error}.") from None
        if out.remote:
            _fetch_appendable(out, local)
        for partial in local.rglob(f".{'?' * 32}{cache.PARTIAL}"):
            partial.unlink(missing_ok=True)
        yield LockedOutput(out, local)


def _fetch_appendable(out: Folder, local: Path) -> None:
    """The bucket is the record: another head may have moved on since this one last ran."""
    shutil.rmtree(local / layout.TENSORBOARD, ignore_errors=True)
    events = [f"{layout.TENSORBOARD}/{name}" for name in (out / layout.TENSORBOARD).files()]
    for name in events:
        write_whole(local / name, out.read(name) or b"")
    journal = out.read(layout.JOURNAL)
    if journal == b"":  # No search uploads an empty one, so that is damage.
        log.warning("%s/%s is empty. The search goes on from this machine's copy, if it has one.", out, layout.JOURNAL)
    else:
        write_whole(local / layout.JOURNAL, journal or b"")


class Lease:
    def __init__(self, out: Folder) -> None:
        self.out = out
        self.token = uuid.uuid4().hex
        self._guarded = Folder(out.location, (out.location, self.token))
        self.lost = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> Folder:
        """The folder, such that every write to it, in any process, checks the lease first."""
        seen = self.out.read_json(layout.LEASE)
        if seen:
            log.info("Checking whether the search that last wrote to %s is still alive.", self.out)
            deadline = time.monotonic() + EXPIRY_SECONDS
            while time.monotonic() < deadline and (now := self.out.read_json(layout.LEASE)):
                if now != seen:
                    raise self._taken(now)
                time.sleep(RENEW_SECONDS / 3)
        self._write(self.out)
        time.sleep(RENEW_SECONDS / 3)  # Of two that write at once, the later one stays.
        holder = self._holder()
        if holder.get("token") != self.token:
            raise self._taken(holder)
        self._thread.start()
        return self._guarded

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if self._held():
            self.out.remove(layout.LEASE)

    def _holder(self) -> dict[str, object]:
        return self.out.read_json(layout.LEASE) or {}

    def _held(self) -> bool:
        if not self.lost:
            self.lost = self._holder().get("token") != self.token
        return not self.lost

    def _write(self, out: Folder) -> None:
        holder = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid(), "renewed": time.time()}
        out.write_json(layout.LEASE, holder)

    def _renew(self) -> None:
        while not self._stop.wait(RENEW_SECONDS):
            try:
                if not self._held():
                    return
                self._write(self._guarded)  # Another search may take over while a write waits out an outage.
            except (OSError, LeaseLostError) as error:
                log.debug("The lease was not renewed: %s", error)

    def _taken(self, holder: dict[str, object]) -> InputError:
        where = f"process {holder.get('pid')} on {holder.get('host')}"
        return InputError(f"Another search is running in {self.out} ({where}). Wait for it, or use another --out.")
