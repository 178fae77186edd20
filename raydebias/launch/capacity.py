"""How many trials a machine or a cluster can hold, now or after its autoscaler has grown it."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from raydebias.config.sections import Resources
from raydebias.errors import InputError

# An autoscaler with no cap still gets a finite number of trials at a time.
UNCAPPED_NODES = 64
# `ray up` leaves the cluster file here, on the head.
LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"
# Elsewhere a label on the head declares each kind of worker, as in `raydebias/one-gpu: 4x3cpu-1gpu`.
LABEL_PREFIX = "raydebias/"


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int = 1

    def workers(self, cpus: int, gpus: float) -> int:
        by_gpu = int(self.gpus) * math.floor(1 / gpus + 1e-9) if gpus else math.inf
        return int(min(self.cpus // cpus, by_gpu)) * self.count


@dataclass(frozen=True)
class TrialResources:
    """What each trial gets, with `auto` resolved."""

    workers: int
    cpus: int
    gpus: float
    slots: int  # Trials that fit at once.
    device: str  # As `--device` takes it.

    def __str__(self) -> str:
        each = f"{self.cpus} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        return each if self.workers == 1 else f"{self.workers} workers of {each}"


@dataclass(frozen=True)
class Capacity:
    live: list[Nodes]
    scalable: list[Nodes]  # The autoscaler's node types at their caps, its head included.

    @property
    def one_machine(self) -> bool:
        return max(sum(nodes.count for nodes in group) for group in (self.live, self.scalable)) == 1

    @property
    def live_cpus(self) -> int:
        return max(sum(int(nodes.cpus) * nodes.count for nodes in self.live), 1)

    @property
    def most_gpus(self) -> int:
        return max(sum(int(nodes.gpus) * nodes.count for nodes in group) for group in (self.live, self.scalable))

    def per_trial(self, resources: Resources) -> TrialResources:
        any_gpu = self.most_gpus > 0
        gpus = float(any_gpu) if resources.gpus == "auto" else resources.gpus
        now, grown = (
            sum(nodes.workers(resources.cpus, gpus) for nodes in group) for group in (self.live, self.scalable)
        )
        slots = max(now, grown) // resources.workers
        granted = TrialResources(resources.workers, resources.cpus, gpus, slots, resources.device if gpus else "cpu")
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


def cores() -> int:
    """Those that a container's limit and this process's affinity leave."""
    import joblib

    return joblib.cpu_count()


def this_machine(device: str, cpus: int | None = None) -> Capacity:
    import torch

    from raydebias.training.hardware import choose_device

    usable = choose_device(device).type == "cuda"
    return Capacity([Nodes(cpus or cores(), torch.cuda.device_count() * usable)], [])


def live_nodes() -> list[Nodes]:
    import ray

    return [_nodes(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def joined_cluster() -> Capacity:
    """Neither autoscaler tells what it can add, so the cluster's own file must."""
    import ray

    labels = {key: value for node in ray.nodes() if node["Alive"] for key, value in node["Labels"].items()}
    here = ray.get_runtime_context().get_node_id()
    head = next(_nodes(node["Resources"]) for node in ray.nodes() if node["NodeID"] == here)
    workers = labelled_workers(labels) or launcher_workers(Path(LAUNCHER_FILE).expanduser())
    return Capacity(live_nodes(), [head, *workers] if workers else [])


def labelled_workers(labels: dict[str, str]) -> list[Nodes]:
    found = []
    for key, value in labels.items():
        if key.startswith(LABEL_PREFIX):
            if not (parts := re.fullmatch(r"(\d+)x(\d+)cpu-(\d+)gpu", value)):
                raise InputError(f"The head's label {key} is '{value}'. For four nodes it reads like 4x3cpu-1gpu.")
            found.append(Nodes(int(parts[2]), int(parts[3]), int(parts[1])))
    return found


def launcher_workers(path: Path) -> list[Nodes]:
    cluster = (YAML(typ="safe").load(path) if path.exists() else None) or {}
    cap = cluster.get("max_workers", UNCAPPED_NODES)
    kinds = cluster.get("available_node_types", {}).values()
    return [_nodes(kind.get("resources", {}), min(kind.get("max_workers", cap), cap)) for kind in kinds]


def _nodes(resources: dict[str, float], count: int = 1) -> Nodes:
    return Nodes(resources.get("CPU", 0), resources.get("GPU", 0), count)
