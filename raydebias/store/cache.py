"""This machine's cache, which any number of processes share, and its size limit. Deleting it costs only time."""

import contextlib
import errno
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raydebias.errors import InputError
from raydebias.progress import log

PARTIAL = ".partial"
RUNNING = "running"
DEFAULT_GB = 20
# The kinds that grow with users' data. The others hold a few small files.
KINDS = ("data", "pixels", "pictures", "memory", "stages", "buckets")
# RAYDEBIAS_CACHE may name a folder that has a data/ of the user's own.
_ENTRY_NAME = re.compile(rf"([a-z]+-)?[0-9a-f]{{20}}(\.safetensors|{re.escape(PARTIAL)})?")
_COMMAND_PREFIX = "command-"


def cache_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raydebias"
    return Path(os.environ.get("RAYDEBIAS_CACHE") or base).expanduser().absolute()


def digest(*parts: Any) -> str:
    """A short stable name for JSON values and Settings objects."""
    text = json.dumps(parts, sort_keys=True, default=lambda settings: settings.model_dump())
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def lock(kind: str, key: str) -> FileLock:
    folder = cache_root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{key}.lock")


def usage_lock() -> FileLock:
    """Held to mark an entry as used and to remove entries, so that neither overtakes the other."""
    return lock(RUNNING, "usage")


def mark_used(path: Path) -> None:
    """An entry's date says when it was last used. One that is missing or read-only needs none."""
    with contextlib.suppress(OSError), usage_lock():
        os.utime(path)


@contextlib.contextmanager
def naming_the_cache() -> Iterator[None]:
    """NumPy's and the system's errors for a full disk name no path."""
    try:
        yield
    except OSError as error:
        unnamed = error.errno is None and "requested and" in str(error)
        if not unnamed and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        reason = error.strerror or "No space left on device"
        raise OSError(f"Cannot write to the cache, {cache_root()}: {reason}. RAYDEBIAS_CACHE moves it.") from error


def entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`. One process builds it while the others wait, and it appears whole."""
    folder = cache_root() / kind / key
    mark_used(folder)
    if folder.is_dir():
        return folder
    with naming_the_cache(), lock(kind, key):
        if not folder.is_dir():
            partial = folder.with_name(key + PARTIAL)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                for path in partial.iterdir():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextlib.contextmanager
def using_the_cache() -> Iterator[None]:
    """Keeps what is used inside it from being removed, and at its end removes the oldest of the rest."""
    limit = limit_bytes()
    with contextlib.ExitStack() as stack:
        # Whatever needs to write to the cache names the fault itself, and some commands never do.
        with contextlib.suppress(OSError), usage_lock():
            folder = cache_root() / RUNNING / f"{_COMMAND_PREFIX}{uuid.uuid4().hex}"
            folder.mkdir()  # Its date is when the command began.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_life_lock(folder))
            stack.callback(_trim, limit)
        yield


def is_in_use() -> bool:
    """Whether a command is running under this account."""
    with usage_lock():
        return _earliest_start() < math.inf


def limit_bytes() -> float:
    text = os.environ.get("RAYDEBIAS_CACHE_GB") or str(DEFAULT_GB)
    if not re.fullmatch(r"\d*\.?\d+", text.strip()):
        raise InputError(f"RAYDEBIAS_CACHE_GB is the cache's size in gigabytes, such as {DEFAULT_GB}, not '{text}'.")
    return float(text) * 10**9


def _life_lock(folder: Path) -> FileLock:
    """The system drops it when its holder dies."""
    return FileLock(folder / "lock", timeout=0, thread_local=False)


def _trim(limit: float) -> None:
    try:
        with usage_lock():
            _remove_oldest(limit, _earliest_start())
    except OSError as error:  # The command's own work is done, and must not look failed.
        log.debug("The cache was not trimmed: %s", error)


def _earliest_start() -> float:
    """Of the commands that are running. The folders of those that were killed go."""
    starts = []
    for folder in (cache_root() / RUNNING).glob(f"{_COMMAND_PREFIX}*"):
        try:
            start = folder.stat().st_mtime
            with _life_lock(folder):
                shutil.rmtree(folder, ignore_errors=True)
        except Timeout:
            starts.append(start)
        except FileNotFoundError:  # It has just ended.
            continue
    return min(starts, default=math.inf)


def _remove_oldest(limit: float, in_use_from: float) -> None:
    paths: list[Path] = []
    for kind in KINDS:
        paths += (cache_root() / kind).glob("*")
    entries = []
    for path in paths:
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another command has just finished building it.
                entries.append((path.stat().st_mtime, _size(path), path))
    # A mistyped command must not cost the last one's data, which may alone be over the limit.
    if all(used < in_use_from for used, _, _ in entries):
        return
    total = sum(size for _, size, _ in entries)
    for used, size, path in sorted(entries):
        if total <= limit or used >= in_use_from:
            return
        _remove(path)
        total -= size


def _size(entry: Path) -> int:
    files = entry.rglob("*") if entry.is_dir() else [entry]
    return sum(file.stat().st_size for file in files)


def _remove(entry: Path) -> None:
    if entry.is_dir():
        # Renamed first, so that an interruption leaves no half of an entry under its name.
        shutil.rmtree(entry.rename(entry.with_name(uuid.uuid4().hex[:20] + PARTIAL)))
    else:
        entry.unlink(missing_ok=True)
