"""Connects to Ray: a running cluster where there is one, and otherwise a private one on loopback."""

import contextlib
import functools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, utils

from raydebias.config.sections import Resources
from raydebias.errors import InputError, RunError
from raydebias.launch import capacity
from raydebias.launch.capacity import TrialResources
from raydebias.launch.local_cluster import LOOPBACK_ENVIRONMENT
from raydebias.progress import log
from raydebias.store.cache import cache_root


@dataclass(frozen=True)
class Connection:
    granted: TrialResources
    one_machine: bool


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def cluster_address(address: str | None) -> str | None:
    """The cluster to join, as Ray's own tools find it, or None for a private one."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if address in (None, "", "auto"):
        started = utils.read_ray_address()  # Left by `ray start`, and so by `ray up`.
        if started and _answers(started):
            return started
        if address:
            raise InputError("The address is `auto`, but no Ray cluster is running on this machine.")
        return None
    assert address is not None
    if not _answers(address):
        raise InputError(f"No Ray cluster answers at '{address}'. Give host:port, auto, local, or http://host:port.")
    return address


@contextlib.contextmanager
def _warm_workers() -> Iterator[dict[str, str]]:
    """Has Tune use the workers that Ray starts for each core. Yields the variables that make them import torch.

    Tune gives its actors a runtime environment, which only a new process can have. A private Ray's workers
    inherit this process's variables, so they need none.
    """
    from ray.tune.execution.class_cache import _ActorClassCache

    with mock.patch.object(_ActorClassCache, "get", staticmethod(functools.cache(ray.remote))):
        yield {"RAY_preload_python_modules": "ray.tune,torch", "OMP_NUM_THREADS": "1"}


def short_temporary_folder() -> str:
    """Ray's sockets lie up to 80 characters below it, and macOS allows 103 in all. Its TMPDIR alone has 49."""
    choices = (os.environ.get("RAY_TMPDIR"), tempfile.gettempdir())
    return next((folder for folder in choices if folder and len(os.fsencode(folder)) <= 23), "/tmp")


@contextlib.contextmanager
def _private_ray(cpus: int, dashboard: bool, variables: dict[str, str]) -> Iterator[str]:
    scratch = tempfile.mkdtemp(prefix="rd", dir=short_temporary_folder())
    command = [sys.executable, "-m", "raydebias.launch.local_cluster", scratch, str(cpus), "dashboard" * dashboard]
    environment = os.environ | LOOPBACK_ENVIRONMENT | variables | {"RAYDEBIAS_CACHE": str(cache_root())}
    environment.pop("RAY_ADDRESS", None)
    pipes: dict[str, Any] = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    # In its own session, so that Ctrl-C reaches this process alone. Leaving closes its input and waits.
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as cluster:
        assert cluster.stdin and cluster.stdout
        try:
            reply = json.loads(cluster.stdout.readline() or '{"error": "its process ended"}')
            if "error" in reply:
                raise RunError(f"The local Ray did not start: {reply['error']}")
            yield reply["address"]
        finally:
            cluster.stdin.close()
            cluster.wait()


@contextlib.contextmanager
def _driver(address: str, modules: Sequence[str]) -> Iterator[None]:
    loopback = address.startswith(("127.", "localhost:"))
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if loopback:  # Or Ray finds its own address by the route to a public DNS server.
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would upload the working folder, photos and all. It reads the variable at import.
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.callback(ray.shutdown)
        try:
            runtime = {"py_modules": list(modules)} if modules else None
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, runtime_env=runtime)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise RunError(f"Cannot join Ray at {address}: {error}") from error
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces it.
        yield


@contextlib.contextmanager
def connect(
    address: str | None, resources: Resources, modules: Sequence[str] = (), trials: int = 0
) -> Iterator[Connection]:
    """`modules` are files or packages that every worker must be able to import.

    `trials` could run at once. If they fill a private Ray's cores, its workers import torch while it starts.
    """
    with contextlib.ExitStack() as stack:
        if ray.is_initialized():  # The caller's own connection, which is left as it is.
            room = capacity.joined_cluster()
        elif joined := cluster_address(address):
            log.info("Joining the Ray cluster at %s.", joined)
            stack.enter_context(_driver(joined, modules))
            room = capacity.joined_cluster()
        else:
            cpus = int(utils.get_num_cpus())
            room = capacity.this_machine(cpus)
            each = room.per_trial(resources)  # Refuse before waiting for Ray to start.
            # Otherwise some of those workers would hold torch for nothing, or load it before they have their GPU.
            warm = min(trials, each.slots) == cpus and not each.gpus and not modules
            variables = stack.enter_context(_warm_workers()) if warm else {}
            # Ray Train frees a dead trial's placement group through the dashboard.
            private = stack.enter_context(_private_ray(cpus, resources.workers > 1, variables))
            stack.enter_context(_driver(private, modules))
        granted = room.per_trial(resources)
        if granted.must_grow:
            log.info("Waiting for the autoscaler to add nodes: each trial needs %s.", granted)
        yield Connection(granted, room.one_machine)
