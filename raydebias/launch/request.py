"""Runs a job in a process that Ray started, on a node that may share no disk with the driver."""

import contextlib
import shutil
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path

import ray
import torch
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydebias.errors import InputError
from raydebias.images.decoding.store import ARRAYS, arrays_folder
from raydebias.launch.capacity import TrialResources, living
from raydebias.parallel import DistContext
from raydebias.store import cache, layout
from raydebias.store.cache import using_the_cache
from raydebias.store.folder import Folder
from raydebias.training.hardware import choose_device
from raydebias.trials.job import Job, Report, failure
from raydebias.trials.run import run_job

CHUNK_BYTES = 32 * 2**20
_SHARED_FOLDER_NEEDED = (
    "Only the head can see {}, and trials run on other nodes. "
    "Use --out s3://… or gs://…, or a folder that every node mounts."
)


@ray.remote(num_cpus=0)
def _read_chunk(path: str, offset: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


@ray.remote(num_cpus=0)
def _sees(path: str) -> bool:
    return Path(path).exists()


@dataclass(frozen=True)
class RemoteArrays:
    """A folder of arrays in the driver's cache, which each other node fetches once into its own."""

    node: str
    files: dict[str, tuple[str, int]]  # Each one's path on that node, and its size.

    @classmethod
    def of(cls, name: str) -> "RemoteArrays":
        files = {path.name: (str(path), path.stat().st_size) for path in arrays_folder(name).iterdir()}
        return cls(ray.get_runtime_context().get_node_id(), files)

    @property
    def is_elsewhere(self) -> bool:
        return self.node != ray.get_runtime_context().get_node_id()

    def deliver(self, name: str, out: Folder) -> None:
        if not out.exists(layout.STUDY):  # A node that the autoscaler added could not be asked earlier.
            raise InputError(_SHARED_FOLDER_NEEDED.format(out))
        folder = arrays_folder(name)
        if self._is_damaged(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            cache.entry(ARRAYS, name, self._fetch)
        except RayTaskError as error:
            gone = getattr(error.cause, "filename", None) or error.cause
            raise OSError(f"The cache was deleted during the search: {gone} is gone.") from None

    def _is_damaged(self, folder: Path) -> bool:
        """Whether a copy in `folder` has another size than the driver's file."""
        for name, (path, size) in self.files.items():
            copy = folder / name
            if copy != Path(path) and copy.exists() and copy.stat().st_size != size:
                return True
        return False

    def _fetch(self, folder: Path) -> None:
        read = _read_chunk.options(scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False))
        for name, (path, size) in self.files.items():
            with (folder / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(ray.get(read.remote(path, offset)))


def check_shared(marker: Path) -> None:
    """Refuse a local output folder that some live node cannot see."""
    asked = []
    for node in living():
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        asked.append(_sees.options(scheduling_strategy=there).remote(str(marker)))
    if not all(ray.get(asked)):
        raise InputError(_SHARED_FOLDER_NEEDED.format(marker.parent))


@dataclass(frozen=True)
class JobRequest:
    job: Job
    arrays: dict[str, RemoteArrays]  # By their names in the cache.
    resources: TrialResources


def run_request(request: JobRequest, context: Callable[[torch.device], DistContext]) -> Generator[Report, None, None]:
    # On other nodes than the driver's, no command holds the cache to its size.
    fetches = any(arrays.is_elsewhere for arrays in request.arrays.values())
    with using_the_cache() if fetches else contextlib.nullcontext():
        yield from _run(request, context)


def _run(request: JobRequest, context: Callable[[torch.device], DistContext]) -> Generator[Report, None, None]:
    torch.set_num_threads(request.resources.cpus)
    try:
        dist = context(choose_device(request.resources.device))
        for name, arrays in request.arrays.items():
            arrays.deliver(name, request.job.out)
    except (InputError, OSError) as error:
        yield failure(error)
    else:
        yield from run_job(request.job, dist)
