"""A run's whole state at the end of an epoch.

The learning rate and every random stream follow from the seed and the epoch, so they need no entry.
"""

from typing import Any

from raydebias.methods.base import Method
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.store import layout
from raydebias.store.folder import Folder


def save(method: Method, history: list[dict[str, Any]], folder: Folder) -> None:
    tensors = with_prefix("method", method.state_dict())
    for index, optimizer in enumerate(method.run.optimizers):
        tensors |= with_prefix(f"optimizer.{index}", optimizer.tensors())
    folder.write(layout.CHECKPOINT, pack(tensors, {"format": layout.STUDY_FORMAT, "history": history}))


def restore(method: Method, folder: Folder) -> list[dict[str, Any]]:
    """Load the checkpoint, if there is one, and return a report for each epoch that it covers."""
    world = method.run.world
    data = world.from_leader(folder.read(layout.CHECKPOINT) if world.leads else None)
    if data is None:
        return []
    tensors, record = unpack(data)
    layout.check_format(record, layout.STUDY_FORMAT, f"{folder}/{layout.CHECKPOINT}")
    method.load_state_dict(under_prefix("method", tensors))
    for index, optimizer in enumerate(method.run.optimizers):
        for key, tensor in optimizer.tensors().items():
            tensor.copy_(tensors[f"optimizer.{index}.{key}"])
    return record["history"]
