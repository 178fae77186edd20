"""Writes the lists that users edit, and never over an edit."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from raydebias.progress import log
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder


def write_list(out: Folder, name: str, data: bytes, kept: Sequence[str] = ()) -> str:
    """Returns the name that the list got: its own, or else a numbered one. Files in `kept` stay even if unedited."""
    record = out.read_json(layout.LISTS) or {}
    digests = migrations.list_digests(record.get("digests", {}), out)

    def is_free(candidate: str) -> bool:
        before = out.read(candidate)
        if before in (None, data):
            return True
        is_kept = _resolved(str(out / candidate)) in map(_resolved, kept)
        return not is_kept and _digest(before) in digests.get(candidate, [])

    chosen = next(filter(is_free, _names(name)))
    if chosen != name:
        log.warning("%s/%s may hold your edits or be in use, so it stays. The new list is %s.", out, name, chosen)
    before = out.read(chosen)
    # The record comes first, and has both versions, so that an interruption makes neither look edited.
    digests[chosen] = [_digest(version) for version in (before, data) if version is not None]
    out.write_json(layout.LISTS, {"digests": digests})
    if before != data:
        out.write(chosen, data)
    return chosen


def _names(name: str) -> Iterator[str]:
    yield name
    for number in itertools.count(2):
        yield f"{Path(name).stem}-{number}{Path(name).suffix}"


def _digest(data: bytes | None) -> str:
    return hashlib.sha256(data or b"").hexdigest()


def _resolved(location: str) -> Path:
    return Path(location).expanduser().resolve()
