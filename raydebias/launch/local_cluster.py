"""The process that holds a private Ray on loopback, and ends all of it when its parent is gone.

It watches its standard input, which closes however the parent dies, kill -9 included.
"""

import contextlib
import ctypes
import json
import os
import shutil
import site
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

PR_SET_CHILD_SUBREAPER = 36
OBJECT_STORE_BYTES = 200 * 2**20  # Data is shared by mapped files, so only messages pass through it.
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


@contextlib.contextmanager
def _quiet_dashboard(scratch: Path, wanted: bool) -> Iterator[None]:
    """The dashboard process asks cloud metadata addresses where it is, unless its home has a cluster file.

    The patch fails loudly if a later Ray drops this private function.
    """
    from ray._private import services

    start = services.start_api_server

    def start_with_stub(*arguments: Any, **options: Any) -> Any:
        if not wanted:
            return None, None
        (home := scratch / "home").mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
        (home / ".ray").symlink_to(Path.home() / ".ray")
        with mock.patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            return start(*arguments, **options)

    with mock.patch.object(services, "start_api_server", start_with_stub):
        yield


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

        with _quiet_dashboard(scratch, dashboard):
            context: Any = ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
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
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "dashboard")
