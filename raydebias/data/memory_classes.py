"""The names that a torch or Hugging Face Dataset has for its class numbers."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from raydebias.errors import InputError

# For each column of class numbers, each number's name.
ClassNames = Mapping[str, Mapping[int, Any]]


def hub_class_names(dataset: Any) -> ClassNames:
    """Hugging Face marks no label with -1."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return {}
    return {name: {-1: "", **dict(enumerate(kind.names))} for name, kind in features.items() if hasattr(kind, "names")}


def item_class_names(data: Any) -> Iterator[ClassNames]:
    """For each item, since joined folders number their classes each in their own way."""
    if isinstance(data, IterableDataset):
        return itertools.repeat(_own_names(data))
    owners = [_owner(data, index) for index in range(len(data))]
    parts = {id(owner): owner for owner in owners}
    names = {key: _own_names(part) for key, part in parts.items()}
    known = [found for found in names.values() if found]
    if len(known) < len(names) and any(found != known[0] for found in known):
        raise InputError(
            "The parts of the ConcatDataset have different `classes`, and one has none, so its labels are unknown. "
            "Give that part `classes` too."
        )
    shared = known[0] if known else {}
    return (names[id(owner)] or shared for owner in owners)


def _owner(data: Any, index: int) -> Any:
    """The Dataset whose classes an item's label counts."""
    if hasattr(data, "classes"):
        return data
    if isinstance(data, Subset):
        return _owner(data.dataset, int(data.indices[index]))
    if isinstance(data, ConcatDataset):
        index %= len(data)
        part = bisect.bisect_right(data.cumulative_sizes, index)
        start = data.cumulative_sizes[part - 1] if part else 0
        return _owner(data.datasets[part], index - start)
    return data


def _own_names(data: Any) -> ClassNames:
    classes = getattr(data, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray):
        return hub_class_names(data)
    names = dict(enumerate(classes))
    if getattr(data, "target_transform", None) is None or not hasattr(data, "class_to_idx"):
        return {"label": names}
    # torchvision's `classes` name the labels from before its target_transform. Merged classes have no name.
    labels = [np.ravel(data.target_transform(number)).tolist() for number in names]
    renamed = {label[0]: name for label, name in zip(labels, classes, strict=True) if len(label) == 1}
    return {"label": renamed if len(renamed) == len(names) else {}}
