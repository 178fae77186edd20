"""Watches for the nodes that the autoscaler is to add, since the head is billed while it waits."""

import re
import subprocess
import sys
import time
from pathlib import Path

from raydebias.errors import RunError
from raydebias.launch.capacity import TrialResources, live_nodes
from raydebias.progress import log

CHECK_SECONDS = 30.0


def launch_failures() -> str:
    """Both of Ray's autoscalers list their failures in `ray status`, and no public function does."""
    import ray

    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", "--verbose", f"--address={address}"]
    printed = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout
    found = re.search(r"^Recent failures:\n((?: .*\n)+)", printed, re.MULTILINE)
    lines = re.sub(r" \(latest_attempt: .*?\)", "", found[1] if found else "").splitlines()
    listed = " ".join(dict.fromkeys(line.strip() for line in lines if "(no failures)" not in line))
    return f"{listed} {_logged_cause()}".strip() if listed else ""


def _logged_cause() -> str:
    """The second autoscaler leaves the cloud's own words out of `ray status`, and writes them to the head's log."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    socket = next(node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == here)
    if not (path := Path(socket).parents[1] / "logs" / "monitor.log").exists():
        return ""
    causes = re.findall(r"Failed to launch \d+ nodes of type \S+: (.*)", path.read_text("utf-8", "replace"))
    return causes[-1] if causes else ""


class NodeWait:
    def __init__(self, needed: TrialResources, minutes: float) -> None:
        self.needed, self.minutes = needed, minutes
        self._since: float | None = None
        self._next, self._reason = 0.0, ""

    def check(self) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next, needed = now + min(CHECK_SECONDS, 15 * self.minutes), self.needed
        if sum(nodes.workers(needed.cpus, needed.gpus) for nodes in live_nodes()) >= needed.workers:
            self._since = None
        elif self._since is None:
            self._since = now
            log.info(
                "Waiting for the autoscaler to add nodes, for at most %g minutes: each trial needs %s.",
                *(self.minutes, needed),
            )
        else:
            if (reason := launch_failures()) and reason != self._reason:
                self._reason = reason
                log.warning("The autoscaler cannot launch a node. %s", reason)
            if now - self._since > 60 * self.minutes:
                raise RunError(
                    f"No node with {needed} came up in {self.minutes:g} minutes (resources.wait_minutes). "
                    f"{self._reason or 'The autoscaler names no failure: see `ray status`, or the pending pods.'}\n"
                    "The same command resumes. The head is billed until you take the cluster down."
                )
