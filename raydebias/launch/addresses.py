"""What `--address` and RAY_ADDRESS mean."""

import os
import socket
import sys
from pathlib import Path

from raydebias.errors import InputError


def job_address(address: str | None) -> str | None:
    """The dashboard to which a search is submitted, if one is named."""
    address = address or os.environ.get("RAY_ADDRESS", "")
    return address if address.startswith(("http://", "https://")) else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def address_file() -> Path:
    """Where `ray start`, and so `ray up`, leaves its address. `ray.init("auto")` would hang on a stale one."""
    base = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    return Path(base, "ray", "ray_current_cluster")


def cluster_address(address: str | None) -> str | None:
    """The cluster to join, as Ray's own tools find it, or None for a private one."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if not address or address == "auto":
        if address_file().exists() and _answers(started := address_file().read_text(encoding="utf-8").strip()):
            return started
        if address:
            raise InputError("The address is `auto`, but no Ray cluster is running on this machine.")
        return None
    if not _answers(address):
        raise InputError(f"No Ray cluster answers at '{address}'. Give host:port, auto, local, or http://host:port.")
    return address
