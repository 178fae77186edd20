"""This machine's cache, which any number of processes share. Deleting it costs only time."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from raydebias.store.folder import PARTIAL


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


def entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`. One process builds it while the others wait, and it appears whole."""
    folder = cache_root() / kind / key
    if folder.is_dir():
        return folder
    with lock(kind, key):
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
