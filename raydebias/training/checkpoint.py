"""A run's whole state at the end of an epoch.

The learning rate and every random stream follow from the seed and the epoch, so they need no entry.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from raydebias.methods.base import Method
from raydebias.models.classifier import WeightAverage
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.parallel import DistContext
from raydebias.store import layout
from raydebias.store.folder import Folder


def save(methods: Sequence[Method], history: list[dict[str, Any]], folder: Folder) -> None:
    """`methods` are a run's fold models, if it has any, and then the model that ships."""
    tensors: dict[str, Tensor] = {}
    for place, method in _places(methods):
        tensors |= with_prefix(f"{place}method", method.state_dict())
        if method.run.average is not None:
            tensors |= with_prefix(f"{place}average", method.run.average.tensors())
        for index, optimizer in enumerate(method.run.optimizers):
            tensors |= with_prefix(f"{place}optimizer.{index}", optimizer.tensors())
    folder.write(layout.CHECKPOINT, pack(tensors, {"format": layout.STUDY_FORMAT, "history": history}))


def restore(methods: Sequence[Method], folder: Folder) -> list[dict[str, Any]]:
    """Load the checkpoint, if there is one, and return a report for each epoch that it covers."""
    tensors, history = read(folder, methods[-1].run.dist)
    if tensors:
        fill(methods, tensors)
    return history


def read(folder: Folder, dist: DistContext | None = None) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    dist = dist or DistContext()
    data = dist.from_leader(folder.read(layout.CHECKPOINT) if dist.leads else None)
    if data is None:
        return {}, []
    tensors, record = unpack(data)
    layout.check_format(record, layout.STUDY_FORMAT, f"{folder}/{layout.CHECKPOINT}")
    return tensors, record["history"]


def fill(methods: Sequence[Method], tensors: dict[str, Tensor]) -> None:
    for place, method in _places(methods):
        method.load_state_dict(under_prefix(f"{place}method", tensors))
        means = under_prefix(f"{place}average", tensors)
        if means:
            method.run.average = WeightAverage(method.model)
            _copy(method.run.average.tensors(), means)
        for index, optimizer in enumerate(method.run.optimizers):
            _copy(optimizer.tensors(), under_prefix(f"{place}optimizer.{index}", tensors))


def _copy(targets: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    for name, tensor in targets.items():
        tensor.copy_(stored[name])


def _places(methods: Sequence[Method]) -> list[tuple[str, Method]]:
    """Each method, with the prefix of its tensors' names."""
    *folds, shipped = methods
    places = [(f"fold.{fold}.", method) for fold, method in enumerate(folds)]
    places.append(("", shipped))
    return places
