"""Searches on one cluster take equal shares of it. Each is known to the others by a placement group of one byte."""

import contextlib
import time
import uuid
from collections.abc import Iterator

import ray

from raydebias.launch.capacity import Nodes

PREFIX = "raydebias-search-"
ON_GPUS = "raydebias-gpus-"  # A search whose trials take GPUs has such a group too.
TURN_SECONDS = 120


def share_of(live: int, most: int, place: int, searches: int, now: float) -> int:
    """Of the `live` slots. In its turn, a search may also ask for its share of those that the autoscaler could add.

    No search asks all the time: Tune gives a search's own nodes to its waiting trials, so the others would get none.
    """
    in_line = (place + int(now // TURN_SECONDS)) % searches
    slots = most if in_line == 0 else live
    return slots // searches + ((in_line if live < searches else place) < slots % searches)


def groups_of(prefix: str) -> set[str]:
    groups = ray.util.placement_group_table().values()
    return {group["name"] for group in groups if group["state"] != "REMOVED" and group["name"].startswith(prefix)}


def own_part(nodes: Nodes, searches: int, on_gpus: int, takes_gpus: bool) -> float:
    """Of what a node costs. Nodes with GPUs are there for the searches that take those."""
    return takes_gpus / on_gpus if nodes.gpus and on_gpus else 1 / searches


class Sharing:
    def __init__(self, name: str) -> None:
        self.name = name

    def searches(self) -> list[str]:
        return sorted({self.name} | groups_of(PREFIX))

    def share(self, live: int, most: int = 0) -> int:
        searches = self.searches()
        return share_of(live, max(live, most), searches.index(self.name), len(searches), time.time())


@contextlib.contextmanager
def sharing(prefix: str = PREFIX) -> Iterator[Sharing]:
    """Ray removes the group itself if this process dies."""
    name = f"{prefix}{uuid.uuid4().hex}"
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = ray.util.placement_group([{"memory": 1}], name=name, bundle_label_selector=[here])
    try:
        yield Sharing(name)
    finally:
        ray.util.remove_placement_group(group)
