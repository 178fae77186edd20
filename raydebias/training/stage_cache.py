"""First stages' outputs, shared between the trials on one machine."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import safetensors
from safetensors import SafetensorError

from raydebias.parallel import DistContext
from raydebias.store import cache
from raydebias.store.folder import write_whole

KIND = "stages"
# A search over a stage's own parameters adds an entry for each trial, so old ones must go.
BUDGET_BYTES = 2**31


def cached(key: str, dist: DistContext, compute: Callable[[], bytes]) -> bytes:
    """`compute()`, which all ranks must run together, or what it gave before."""
    path = cache.cache_root() / KIND / f"{key}.safetensors"
    # A leader waiting for a lock would time its other ranks out; a group computes again instead.
    lock = cache.lock(KIND, key[:2]) if dist.size == 1 else contextlib.nullcontext()
    with lock:
        data = dist.from_leader(_read(path) if dist.leads else None)
        if data is not None:
            return data
        data = compute()
        if dist.leads:
            with cache.naming_the_cache():
                write_whole(path, data)
            _evict()
        return data


def _read(path: Path) -> bytes | None:
    """None where the entry is missing or damaged, so that it is computed again."""
    try:
        data = path.read_bytes()
        safetensors.deserialize(data)
        os.utime(path)
    except (FileNotFoundError, SafetensorError):
        return None
    return data


def _evict() -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
        entries = [(path.stat(), path) for path in (cache.cache_root() / KIND).glob("*.safetensors")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > BUDGET_BYTES:
                path.unlink()
