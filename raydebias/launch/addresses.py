"""What `--address` and RAY_ADDRESS mean, and the environment variables under which Ray runs."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from raydebias.errors import InputError
from raydebias.launch.capacity import LAUNCHER_FILE, launcher_workers
from raydebias.progress import log

LOOPBACK_HOSTS = "127.0.0.1,localhost,::1"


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
    base = os.environ.get("RAY_TMPDIR")
    if not base and sys.platform == "linux":
        base = os.environ.get("TMPDIR")
    return Path(base or "/tmp", "ray", "ray_current_cluster")


def _running_here() -> str | None:
    """The address of the cluster that `ray start` began on this machine, if it still answers."""
    if not address_file().exists():
        return None
    started = address_file().read_text(encoding="utf-8").strip()
    return started if _answers(started) else None


def cluster_address(address: str | None) -> str | None:
    """The cluster to join, or None for a private one. Joining sends it the images, so it must be asked for.

    Ray sets RAY_ADDRESS in a job, and KubeRay sets it in its pods.
    """
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        return _unasked()
    if address == "local":
        return None
    if address == "auto":
        started = _running_here()
        if started:
            return started
        raise InputError("The address is `auto`, but no Ray cluster is running on this machine.")
    if not _answers(address):
        raise InputError(f"No Ray cluster answers at '{address}'. Give host:port, auto, local, or http://host:port.")
    return address


def _unasked() -> str | None:
    """Only the head of `ray up` joins its cluster. It has the user's own cluster file, with its node types."""
    if not address_file().exists():
        return None
    if launcher_workers(Path(LAUNCHER_FILE).expanduser()):
        return _running_here()
    log.info("A Ray cluster was started on this machine, and is not used. To join it, set RAY_ADDRESS=auto.")
    return None


def bypassing_proxies() -> dict[str, str]:
    """The variables that keep loopback traffic from a proxy. Downloads still go through it."""
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return {}  # On macOS, any such variable would hide the system's own proxy.
    usual = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    for_grpc = os.environ.get("no_grpc_proxy") or usual  # noqa: SIM112
    lists = {"no_proxy": usual, "NO_PROXY": usual, "no_grpc_proxy": for_grpc}
    return {name: _with_loopback(hosts) for name, hosts in lists.items()}


def _with_loopback(hosts: str | None) -> str:
    if hosts == "*":  # It means every host only when it stands alone.
        return hosts
    return f"{hosts},{LOOPBACK_HOSTS}" if hosts else LOOPBACK_HOSTS


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the whole environment is as it was, since Ray adds to it too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
