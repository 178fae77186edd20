"""The process that holds a private Ray on loopback, and ends all of it when its parent is gone.

It watches its standard input, which closes however the parent dies, kill -9 included.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from raydebias.errors import RunError
from raydebias.launch.addresses import bypassing_proxies
from raydebias.launch.ray_privates import no_metadata_requests, no_monitors
from raydebias.store.cache import cache_root

PR_SET_CHILD_SUBREAPER = 36
OBJECT_STORE_BYTES = 100 * 2**20  # For each core. Data sets are mapped files, so only chunks pass through it.
LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback on Linux too.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def short_temporary_folder() -> str:
    """Ray's sockets lie up to 80 characters below it, and macOS allows 103 in all. Its TMPDIR alone has 49."""
    for folder in (os.environ.get("RAY_TMPDIR"), tempfile.gettempdir()):
        if folder and len(os.fsencode(folder)) <= 23:
            return folder
    return tempfile.gettempdir() if sys.platform == "win32" else "/tmp"  # There Ray has no such sockets.


@contextlib.contextmanager
def started(cpus: int, dashboard: bool) -> Iterator[Callable[[], str]]:
    """Starts that process, and yields what waits for its Ray's address."""
    scratch = tempfile.mkdtemp(prefix="rd", dir=short_temporary_folder())
    command = [sys.executable, "-m", __name__, scratch, str(cpus)]
    if dashboard:
        command.append("--dashboard")
    environment = os.environ | LOOPBACK_ENVIRONMENT | bypassing_proxies() | {"RAYDEBIAS_CACHE": str(cache_root())}
    environment |= {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}  # Tune starts its own.
    environment.pop("RAY_ADDRESS", None)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # In its own session, so that Ctrl-C reaches this process alone. Leaving closes its input and waits.
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        assert process.stdin

        def address() -> str:
            assert process.stdout
            line = process.stdout.readline()
            if not line:
                raise RunError("The local Ray did not start: its process ended")
            reply = json.loads(line)
            if "error" in reply:
                raise RunError(f"The local Ray did not start: {reply['error']}")
            return reply["address"]

        try:
            yield address
        finally:
            process.stdin.close()
            process.wait()


def _end_with_parent(scratch: Path) -> None:
    os.read(0, 1)
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main(scratch: Path, cpus: int, dashboard: bool) -> None:
    if sys.platform == "linux":
        # Orphans are then handed to this process and not to init, so none escapes the clean-up.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    threading.Thread(target=_end_with_parent, args=(scratch,)).start()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        port = free_port()
        # Otherwise Ray Train's cleaner may ask another Ray on this machine.
        os.environ["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{port}"
        import ray

        with no_metadata_requests(scratch, dashboard), no_monitors():
            context: Any = ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES * min(cpus, 16),
                include_dashboard=dashboard,
                dashboard_port=port,
                log_to_driver=False,
                _temp_dir=str(scratch),
            )
        reply = {"address": context.address_info["gcs_address"]}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(reply), file=answer, flush=True)
    time.sleep(2**31)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), "--dashboard" in sys.argv[3:])
