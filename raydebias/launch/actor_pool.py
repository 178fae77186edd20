"""Works through chunks on Ray actors: one for each core, or two for each GPU.

ray.util.ActorPool would give a chunk to an actor whose node the autoscaler may never bring, and loses it with its node.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from raydebias.errors import RunError
from raydebias.pool import Hardware, Piece, Result

# One decodes while the other encodes.
ACTORS_ON_A_GPU = 2
RESTARTS = 5
MOST_WAITING = 32  # Chunks that the driver holds for actors that have yet to start.


@ray.remote
class _Worker:
    def __init__(self, work: Callable[[Any, Hardware], Any], hardware: Hardware) -> None:
        self.work = work
        self.hardware = hardware

    def run(self, chunk: Any) -> Any:
        if chunk is None:
            return None
        return self.work(chunk, self.hardware)


def map_on_actors(
    work: Callable[[Piece, Hardware], Result],
    chunks: Iterable[Piece],
    hardware: Hardware,
    workers: int,
    while_waiting: Callable[[], None],
    selector: dict[str, str] | None = None,
) -> Iterator[Result]:
    """`workers` is the number of cores or GPUs. No actor is asked for before there is a chunk for it."""
    if hardware.device == "cpu":
        gpu_share = 0.0
        most = workers
    else:
        gpu_share = 1 / ACTORS_ON_A_GPU
        most = workers * ACTORS_ON_A_GPU
    worker = _Worker.options(num_cpus=1, num_gpus=gpu_share, label_selector=selector)  # type: ignore[attr-defined]
    chunks = iter(chunks)
    deaths = 0
    waiting: list[Piece] = []
    calls: dict[Any, tuple[Any, Piece | None]] = {}  # A call without a chunk tells when its actor is up.
    try:
        while True:
            starting = sum(chunk is None for _, chunk in calls.values())
            free = most - len(calls) + starting
            wanted = min(free, MOST_WAITING) + 1
            waiting += itertools.islice(chunks, max(wanted - len(waiting), 0))
            while len(calls) < most and starting < len(waiting):
                actor = worker.remote(work, hardware)
                starting += 1
                calls[actor.run.remote(None)] = actor, None
            if not waiting and starting == len(calls):
                return
            done, _ = ray.wait(list(calls), timeout=1)
            if not done:
                while_waiting()
                continue
            actor, chunk = calls.pop(done[0])
            try:
                result = ray.get(done[0])
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:  # Its process or its node is gone.
                deaths += 1
                if deaths > RESTARTS * most:
                    raise RunError(f"The processes that read the images keep dying: {error}") from error
                if isinstance(error, OutOfMemoryError):
                    most = max(most - 1, 1)
                if chunk is not None:
                    waiting.append(chunk)
                continue
            if waiting:
                following = waiting.pop(0)
                calls[actor.run.remote(following)] = actor, following
            if chunk is not None:
                yield result
    finally:
        for actor, _ in calls.values():
            ray.kill(actor)
