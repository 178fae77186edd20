"""Powers a cloud's head off once it has been idle for `provider.head_idle_minutes`. The cluster's file starts it.

The machine stops, and its disk stays: nothing on it is lost.
"""

import subprocess
import time
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from raydebias.launch.capacity import LAUNCHER_FILE
from raydebias.store import cache

LOOK_SECONDS = 30
USUAL_MINUTES = 60  # For a mistyped value, which must not leave the head running for ever.
PORTS = (22, 6379)  # People come in at the first, and workers at the second. A worker must not outlive its head.
BUSY_CORES = 0.5  # An idle Ray takes less.


def is_busy() -> bool:
    """Whether anyone is logged in, a worker is up, a command of ours runs, or anything else computes."""
    for link in psutil.net_connections("tcp"):
        if link.status == psutil.CONN_ESTABLISHED and link.laddr.port in PORTS and link.raddr.ip != link.laddr.ip:
            return True
    for process in psutil.process_iter(["cmdline"]):  # It may have been given another cache.
        if any(Path(word).name == "raydebias" for word in (process.info["cmdline"] or [])[:3]):
            return True
    return cache.is_in_use() or psutil.cpu_percent() / 100 * psutil.cpu_count() > BUSY_CORES


def idle_seconds() -> float:
    """Read anew each time, since `ray up` may have brought another file. 0 is never."""
    minutes = YAML(typ="safe").load(Path(LAUNCHER_FILE).expanduser())["provider"].get("head_idle_minutes", 0)
    return 60 * (minutes if type(minutes) in (int, float) and minutes >= 0 else USUAL_MINUTES)


def main() -> None:
    with cache.lock(cache.RUNNING, "idle-head"):  # A second `ray up` starts a second one, which waits.
        busy = time.monotonic()
        while True:
            limit = idle_seconds()
            time.sleep(min(LOOK_SECONDS, limit / 4 or LOOK_SECONDS))
            if not limit or is_busy():
                busy = time.monotonic()
            elif time.monotonic() > busy + limit:
                subprocess.run(["sudo", "shutdown", "-h", "now"], check=True)
                return


if __name__ == "__main__":
    main()
