"""The record of what raydebias wrote to a folder. It replaces or deletes only those bytes, and for the same work."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from raydebias.progress import log
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder, json_bytes

State = Literal["free", "own", "other work", "foreign"]
# A run's folder or log, and those of its files that only a program reads. Hashing each would slow every epoch.
_RUN = r"(trial-\d+(-seed-\d+|-candidate-\d+)?|trials-\d+-to-\d+|seed-\d+)"
_SCRATCH = re.compile(rf".*/{_RUN}(\.txt|/({layout.CHECKPOINT}|{layout.RESULT}|[^/]*tfevents[^/]*))")
_WITH_A_MODEL = (layout.BACKBONE, layout.SIGLIP, layout.TRAINED_ON, layout.TESTED)


@dataclass(frozen=True)
class Written:
    """Each file has a record of its own, so that no two processes write the same one."""

    out: Folder
    work: str = ""  # What the files are about, such as an audit's data.
    records: Folder | None = None  # For a folder in which nothing but the files may be left.

    def state(self, name: str) -> State:
        return self._state(name, self.out.read(name))

    def claim(self, name: str, data: bytes) -> None:
        """For a file that the caller writes."""
        before = self.out.read(name)
        self._record(name, data, before, self._state(name, before))

    def write(self, name: str, data: bytes) -> None:
        """What stands there and is not this work's own is kept beside it."""
        before = self.out.read(name)
        state = self._state(name, before)
        if before is not None and before != data and state != "own":
            kept = next(other for other in _numbered(name, ".kept") if self.out.read(other) in (None, before))
            self.out.write(kept, before)
            log.warning("%s/%s may hold your edits or other work, so it is now %s.", self.out, name, Path(kept).name)
        if before != data or state != "own":
            self._record(name, data, before, state)
        if before != data:
            self.out.write(name, data)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json_bytes(value))

    def write_list(self, name: str, data: bytes, given: Sequence[str] = ()) -> str:
        """A list that a user has edited, or has `given` to the command, stays in place. Returns the new one's name."""
        in_use = {_resolved(path) for path in given}

        def is_free(other: str) -> bool:
            before = self.out.read(other)
            stays = self._state(other, before) == "foreign" or _resolved(str(self.out / other)) in in_use
            return before in (None, data) or not stays

        chosen = next(filter(is_free, _numbered(name)))
        if chosen != name:
            log.warning(
                "%s/%s may hold your edits or be in use, so it stays. The new list is %s.", self.out, name, chosen
            )
        self.write(chosen, data)
        return chosen

    def sweep(self, folder: str) -> None:
        """Deletes the runs in a folder, or one run. A model goes whole or not at all, and other files stay."""
        names = {f"{folder}/{name}" for name in (self.out / folder).files()}
        scratch = {name for name in names if _SCRATCH.fullmatch(name)}
        doomed = set(scratch)
        for run in {name.rpartition("/")[0] for name in names - doomed}:
            recorded = names & {f"{run}/{layout.WEIGHTS}", f"{run}/{layout.MODEL_CARD}"}
            if recorded and all(self.state(name) == "own" for name in recorded):
                doomed |= recorded | (names & {f"{run}/{name}" for name in _WITH_A_MODEL})
        for name in sorted(doomed, key=lambda name: name.endswith(layout.WEIGHTS)):  # By which the rest is known.
            self.out.remove(name)
        for name in doomed - scratch:
            self._records.remove(name)

    def is_recorded(self, name: str) -> bool:
        return self._records.exists(name)

    @property
    def _records(self) -> Folder:
        return self.records or self.out / layout.WRITTEN

    def _record(self, name: str, data: bytes, before: bytes | None, state: State) -> None:
        """The record has both versions, so that an interruption makes neither foreign."""
        digests = [_digest(data)]
        if before is not None and state == "own":
            digests.append(_digest(before))
        self._records.write_json(name, {"work": self.work, "digests": digests})

    def _state(self, name: str, data: bytes | None) -> State:
        if data is None:
            return "free"
        stored = self._records.read(name)
        try:
            record = json.loads(stored or b"")
        except ValueError:  # It is missing or damaged.
            record = {"work": self.work, "digests": migrations.digests(self.out, name)}
        if _digest(data) not in record["digests"]:
            return "foreign"
        return "own" if record["work"] == self.work else "other work"


def _numbered(name: str, mark: str = "") -> Iterator[str]:
    path = PurePosixPath(name)
    yield str(path.with_stem(path.stem + mark))
    for number in itertools.count(2):
        yield str(path.with_stem(f"{path.stem}{mark}-{number}"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _resolved(location: str) -> Path:
    return Path(location).expanduser().resolve()
