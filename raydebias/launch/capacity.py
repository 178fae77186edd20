"""How many trials a machine or a cluster can hold, now or after its autoscaler has grown it."""

import math
from dataclasses import dataclass
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from raydebias.config.sections import Resources
from raydebias.errors import InputError

# An autoscaler with no cap still gets a finite number of trials at a time.
UNCAPPED_NODES = 64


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
    must_grow: bool = False  # Not even one fits until the autoscaler adds a node.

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

    def per_trial(self, resources: Resources) -> TrialResources:
        any_gpu = any(nodes.gpus and nodes.count for nodes in (*self.live, *self.scalable))
        gpus = float(any_gpu) if resources.gpus == "auto" else resources.gpus
        now, grown = (
            sum(nodes.workers(resources.cpus, gpus) for nodes in group) for group in (self.live, self.scalable)
        )
        slots = max(now, grown) // resources.workers
        granted = TrialResources(resources.workers, resources.cpus, gpus, slots, now < resources.workers)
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


def this_machine(cpus: int) -> Capacity:
    import torch

    return Capacity([Nodes(cpus, torch.cuda.device_count())], [])


def joined_cluster() -> Capacity:
    import ray

    live = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    scalable = [Nodes(found.get("CPU", 0), found.get("GPU", 0), count) for found, count in _node_types()]
    return Capacity([Nodes(found.get("CPU", 0), found.get("GPU", 0)) for found in live], scalable)


def _node_types() -> list[tuple[dict[str, float], int]]:
    import ray
    from ray._private.state import state

    if (config := state.get_cluster_config()) and config.node_group_configs:
        return [
            (dict(group.resources), group.max_count if group.max_count >= 0 else UNCAPPED_NODES)
            for group in config.node_group_configs
        ]
    # The first autoscaler publishes nothing, but its process on the head names its file.
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        for word in words if ours in words else ():
            if word.startswith("--autoscaling-config="):
                cluster = YAML(typ="safe").load(Path(word.partition("=")[2]).expanduser())
                cap = cluster.get("max_workers", UNCAPPED_NODES)
                return [
                    (
                        kind.get("resources", {}),
                        min(kind.get("max_workers", cap), cap) + (name == cluster["head_node_type"]),
                    )
                    for name, kind in cluster["available_node_types"].items()
                ]
    return []
