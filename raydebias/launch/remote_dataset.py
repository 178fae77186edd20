"""Gets a job what it needs on a node that shares no disk with the driver."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydebias.data.picture_store import ARRAYS, arrays_folder
from raydebias.errors import InputError
from raydebias.launch.capacity import living
from raydebias.store import cache, layout
from raydebias.store.folder import Folder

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
