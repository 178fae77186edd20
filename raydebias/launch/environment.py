"""The environment variables under which Ray runs."""

import contextlib
import os
from collections.abc import Iterator, Mapping

LOOPBACK_HOSTS = "127.0.0.1,localhost,::1"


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
