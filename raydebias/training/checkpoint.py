"""A run's whole state at the end of an epoch.

The learning rate and every random stream follow from the seed and the epoch, so they need no entry.
"""

from typing import Any

import torch

from raydebias.methods.base import Method
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.store import layout
from raydebias.store.folder import Folder


def save(method: Method, history: list[dict[str, Any]], folder: Folder) -> None:
    tensors = with_prefix("method", method.state_dict())
    for index, optimizer in enumerate(method.run.optimizers):
        for slot, state in optimizer.state_dict()["state"].items():
            tensors |= with_prefix(f"optimizer.{index}.{slot}", state)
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
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in under_prefix(f"optimizer.{index}", tensors).items():
            slot, name = key.split(".", 1)
            if tensor.shape == parameters[int(slot)].shape:
                # The fused optimiser assumes that its state is laid out like the parameter.
                tensor = torch.empty_like(parameters[int(slot)]).copy_(tensor)
            state.setdefault(int(slot), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return record["history"]
