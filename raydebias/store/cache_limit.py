"""Holds the cache to its size. What has been used since a running command began is never removed."""

import contextlib
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from raydebias.errors import InputError
from raydebias.progress import log
from raydebias.store import cache

DEFAULT_GB = 20
# The kinds that grow with users' data. The others hold a few small files.
KINDS = ("data", "pixels", "pictures", "memory", "stages")
# RAYDEBIAS_CACHE may name a folder that has a data/ of the user's own.
_ENTRY_NAME = re.compile(rf"([a-z]+-)?[0-9a-f]{{20}}(\.safetensors|{re.escape(cache.PARTIAL)})?")
_COMMAND_PREFIX = "command-"


@contextlib.contextmanager
def using_the_cache() -> Iterator[None]:
    """Keeps what is used inside it from being removed, and at its end removes the oldest of the rest."""
    limit = limit_bytes()
    with contextlib.ExitStack() as stack:
        # Whatever needs to write to the cache names the fault itself, and some commands never do.
        with contextlib.suppress(OSError), cache.usage_lock():
            folder = cache.cache_root() / cache.RUNNING / f"{_COMMAND_PREFIX}{uuid.uuid4().hex}"
            folder.mkdir()  # Its date is when the command began.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_life_lock(folder))
            stack.callback(_trim, limit)
        yield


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
        with cache.usage_lock():
            _remove_oldest(limit, _earliest_start())
    except OSError as error:  # The command's own work is done, and must not look failed.
        log.debug("The cache was not trimmed: %s", error)


def _earliest_start() -> float:
    """Of the commands that are running. The folders of those that were killed go."""
    starts = []
    for folder in (cache.cache_root() / cache.RUNNING).glob(f"{_COMMAND_PREFIX}*"):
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
        paths += (cache.cache_root() / kind).glob("*")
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
    files = entry.iterdir() if entry.is_dir() else [entry]
    return sum(file.stat().st_size for file in files)


def _remove(entry: Path) -> None:
    if entry.is_dir():
        # Renamed first, so that an interruption leaves no half of an entry under its name.
        shutil.rmtree(entry.rename(entry.with_name(uuid.uuid4().hex[:20] + cache.PARTIAL)))
    else:
        entry.unlink(missing_ok=True)
