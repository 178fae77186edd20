"""How many trials a machine or a cluster can hold, and the wait for the nodes that its autoscaler adds."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from raydebias.config.sections import Resources
from raydebias.errors import InputError, RunError
from raydebias.progress import log

# An autoscaler with no cap still gets a finite number of trials at a time.
UNCAPPED_NODES = 64
# `ray up` leaves the cluster file here, on the head.
LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"
# Elsewhere a label on the head declares each kind of worker, as in `raydebias/one-gpu: 4x3cpu-1gpu`.
LABEL_PREFIX = "raydebias/"
# Each kind of worker carries its number of GPUs under this label, by which a request can pass the large ones over.
GPUS_LABEL = "raydebias-gpus"
# Each node may state the dollars that it costs in an hour.
PRICE_LABEL = "raydebias-price"
# A guess at how long a new node takes to boot and to install torch.
NODE_START_SECONDS = 300.0
CHECK_SECONDS = 30.0


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int = 1
    price: float | None = None

    def workers(self, cpus: int, gpus: float) -> int:
        on_each = int(self.cpus // cpus)
        if gpus:
            on_a_gpu = math.floor(1 / gpus + 1e-9)
            on_each = min(on_each, int(self.gpus) * on_a_gpu)
        return on_each * self.count


def workers_on(kinds: list[Nodes], cpus: int, gpus: float) -> int:
    return sum(nodes.workers(cpus, gpus) for nodes in kinds)


@dataclass(frozen=True)
class TrialResources:
    """What each trial gets, with `auto` resolved."""

    workers: int
    cpus: int
    gpus: float
    slots: int  # Trials that fit at once.
    device: str  # As `--device` takes it.

    def __str__(self) -> str:
        each = f"{self.cpus} CPU"
        if self.gpus:
            each += f" and {self.gpus:g} GPU"
        return each if self.workers == 1 else f"{self.workers} workers of {each}"


@dataclass(frozen=True)
class Capacity:
    live: list[Nodes]
    scalable: list[Nodes]  # The autoscaler's node types at their caps, its head included.

    @property
    def absent(self) -> int:
        """How many of the user's own machines have not joined. Nothing is known of one until it does."""
        if all(nodes.cpus for nodes in self.scalable[1:]):
            return 0
        return max(sum(nodes.count for nodes in self.scalable) - sum(nodes.count for nodes in self.live), 0)

    @property
    def one_machine(self) -> bool:
        now = sum(nodes.count for nodes in self.live)
        grown = sum(nodes.count for nodes in self.scalable)
        return max(now, grown) == 1

    @property
    def live_cpus(self) -> int:
        return max(sum(int(nodes.cpus) * nodes.count for nodes in self.live), 1)

    @property
    def live_gpus(self) -> int:
        return sum(int(nodes.gpus) * nodes.count for nodes in self.live)

    @property
    def most_gpus(self) -> int:
        grown = sum(int(nodes.gpus) * nodes.count for nodes in self.scalable)
        return max(self.live_gpus, grown)

    def small_nodes(self, workers: int, cpus: int, gpus: float) -> dict[str, str]:
        """A label selector that keeps these workers off the large kinds of node, where the smaller ones suffice.

        Ray's autoscaler launches the kind that a request fills best, even one that has failed to launch.
        """
        if workers_on(self.live, cpus, gpus) >= workers:
            return {}
        sizes = sorted({int(nodes.gpus) for nodes in self.scalable})
        for size in sizes[:-1]:
            if workers_on([nodes for nodes in self.scalable if nodes.gpus <= size], cpus, gpus) >= workers:
                larger = ",".join(str(other) for other in sizes if other > size)
                return {GPUS_LABEL: f"!in({larger})"}
        return {}

    def for_encoding(self, seconds: float) -> tuple[int, dict[str, str]]:
        """How many GPUs to ask for, and with which selector, for work that would take one this long."""
        smallest = min((nodes for nodes in self.scalable if nodes.gpus), key=lambda nodes: nodes.gpus, default=None)
        if smallest is None or any(nodes.gpus > smallest.gpus for nodes in self.live):
            return worth_asking(seconds, self.live_gpus, self.most_gpus), {}
        selector = Capacity([], self.scalable).small_nodes(workers=1, cpus=1, gpus=1)
        most = int(smallest.gpus) * smallest.count
        return worth_asking(seconds, self.live_gpus, most), selector

    def per_trial(self, resources: Resources) -> TrialResources:
        any_gpu = self.most_gpus > 0
        gpus = resources.gpus
        if gpus == "auto":
            gpus = 1.0 if any_gpu else 0.0
        now = workers_on(self.live, resources.cpus, gpus)
        grown = workers_on(self.scalable, resources.cpus, gpus)
        slots = max(now, grown) // resources.workers
        device = resources.device if gpus else "cpu"
        granted = TrialResources(resources.workers, resources.cpus, gpus, slots, device)
        place = "this machine" if self.one_machine else "this cluster"
        if gpus and not any_gpu:
            raise InputError(f"resources.gpus is {gpus:g}, but {place} has no GPU and cannot add one. Use auto or 0.")
        if 0 < gpus < 1 and resources.workers > 1:
            raise InputError("resources.gpus: several workers need a whole GPU each, as NCCL cannot share a card.")
        if not slots:
            raise InputError(
                f"resources: a trial asks for {granted}, and {place} can never hold more than "
                f"{max(now, grown)} such workers. Lower resources.workers or resources.cpus."
            )
        return granted


def worth_asking(seconds: float, live: int, most: int) -> int:
    """How many slots to use for work that would take one this long. None is added for less work than its start."""
    return max(min(int(seconds / NODE_START_SECONDS), most), live, 1)


def cores() -> int:
    """Those that a container's limit and this process's affinity leave."""
    import joblib

    return joblib.cpu_count()


def this_machine(device: str, cpus: int | None = None) -> Capacity:
    import torch

    from raydebias.training.hardware import choose_device

    usable = choose_device(device).type == "cuda"
    gpus = torch.cuda.device_count() if usable else 0
    return Capacity([Nodes(cpus or cores(), gpus)], [])


def living() -> list[dict[str, Any]]:
    """Ray's records of the nodes that are up."""
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def this_node() -> dict[str, Any]:
    """Ray's record of the node on which this process runs."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == here)


def live_nodes() -> list[Nodes]:
    return [nodes_of(node["Resources"], node["Labels"]) for node in living()]


def joined_cluster() -> Capacity:
    """Neither autoscaler tells what it can add, so the cluster's own file must."""
    labels: dict[str, str] = {}
    for node in living():
        labels |= node["Labels"]
    workers = labelled_workers(labels) or launcher_workers(Path(LAUNCHER_FILE).expanduser())
    if not workers:
        return Capacity(live_nodes(), [])
    head = nodes_of(this_node()["Resources"], {})
    return Capacity(live_nodes(), [head, *workers])


def labelled_workers(labels: dict[str, str]) -> list[Nodes]:
    found = []
    for key, value in labels.items():
        if key.startswith(LABEL_PREFIX):
            parts = re.fullmatch(r"(\d+)x(\d+)cpu-(\d+)gpu", value)
            if not parts:
                raise InputError(f"The head's label {key} is '{value}'. For four nodes it reads like 4x3cpu-1gpu.")
            count, cpus, gpus = map(int, parts.groups())
            found.append(Nodes(cpus, gpus, count))
    return found


def launcher_workers(path: Path) -> list[Nodes]:
    if not path.exists():
        return []
    cluster = YAML(typ="safe").load(path) or {}
    cap = cluster.get("max_workers", UNCAPPED_NODES)
    found = []
    for kind in cluster.get("available_node_types", {}).values():
        count = min(kind.get("max_workers", cap), cap)
        found.append(nodes_of(kind.get("resources", {}), kind.get("labels", {}), count))
    return found


def nodes_of(resources: dict[str, float], labels: dict[str, str], count: int = 1) -> Nodes:
    price = str(labels.get(PRICE_LABEL, ""))
    if price and not re.fullmatch(r"\d+(\.\d+)?", price):
        raise InputError(f"The label {PRICE_LABEL} is '{price}'. It takes the dollars for an hour, as in \"0.83\".")
    return Nodes(resources.get("CPU", 0), resources.get("GPU", 0), count, float(price) if price else None)


def launch_failures() -> str:
    """Both of Ray's autoscalers list their failures in `ray status`, and no public function does."""
    import ray

    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", "--verbose", f"--address={address}"]
    printed = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout
    found = re.search(r"^Recent failures:\n((?: .*\n)+)", printed, re.MULTILINE)
    if not found:
        return ""
    lines = re.sub(r" \(latest_attempt: .*?\)", "", found[1]).splitlines()
    failures = [line.strip() for line in lines if "(no failures)" not in line]
    listed = " ".join(dict.fromkeys(failures))
    if not listed:
        return ""
    return f"{listed} {_logged_cause()}".strip()


def _logged_cause() -> str:
    """The second autoscaler leaves the cloud's own words out of `ray status`, and writes them to the head's log."""
    session = Path(this_node()["RayletSocketName"]).parents[1]
    path = session / "logs" / "monitor.log"
    if not path.exists():
        return ""
    causes = re.findall(r"Failed to launch \d+ nodes of type \S+: (.*)", path.read_text("utf-8", "replace"))
    return causes[-1] if causes else ""


class Slots:
    """A slot that no live node holds is a demand for a new one. `share` gives this search's part of some slots."""

    def __init__(self, each: TrialResources, concurrency: int | None, share: Callable[[int, int], int]) -> None:
        self.each = each
        self.concurrency = concurrency
        self.share = share
        self._asked = 1  # A node that is on its way stays wanted.

    def count(self, seconds_left: float) -> int:
        each = self.each
        live = workers_on(live_nodes(), each.cpus, each.gpus) // each.workers
        self._asked = worth_asking(seconds_left, self._asked, each.slots)
        wanted = self.concurrency or max(self._asked, self.share(live, live))
        return min(wanted, self.share(live, each.slots))


class NodeWait:
    def __init__(self, needed: TrialResources, minutes: float) -> None:
        self.needed = needed
        self.minutes = minutes
        self._since: float | None = None
        self._next = 0.0
        self._reason = ""

    def check(self) -> None:
        now = time.monotonic()
        if now < self._next:
            return
        self._next = now + min(CHECK_SECONDS, 60 * self.minutes / 4)
        needed = self.needed
        if workers_on(live_nodes(), needed.cpus, needed.gpus) >= needed.workers:
            self._since = None
        elif self._since is None:
            self._since = now
            log.info(
                "Waiting for the autoscaler to add nodes, for at most %g minutes: each trial needs %s.",
                self.minutes,
                needed,
            )
        else:
            reason = launch_failures()
            if reason and reason != self._reason:
                self._reason = reason
                log.warning("The autoscaler cannot launch a node. %s", reason)
            if now - self._since > 60 * self.minutes:
                cause = self._reason or "The autoscaler names no failure: see `ray status`, or the pending pods."
                raise RunError(
                    f"No node with {needed} came up in {self.minutes:g} minutes (resources.wait_minutes). "
                    f"{cause}\n"
                    "The same command resumes. Where spot has no quota, see `market` in the cluster's file."
                )
