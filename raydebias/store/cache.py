"""This machine's cache, which any number of processes share. Deleting it costs only time."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

PARTIAL = ".partial"
RUNNING = "running"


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
