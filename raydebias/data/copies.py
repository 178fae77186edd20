"""Finds the pictures that are copies of each other."""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from raydebias.config.sections import DataSpec
from raydebias.data.decoding import fact_store, mapped_signatures
from raydebias.data.likeness import mismatches
from raydebias.data.neighbours import NEIGHBOURS, crop_proof_projection, nearest_pairs, placed
from raydebias.data.pictures import Framing
from raydebias.data.splitting import inseparable
from raydebias.progress import Meter

# A set that holds most of a class, and more than this many of its pictures, leaves nothing to test that class on.
ALWAYS_WHOLE = 20
PARTS = 10  # Such a set is cut into at least this many.
_ROUNDS = 3
_BATCH = 256


class Copies(NamedTuple):
    names: list[bytes]  # For each picture, a name that its copies share and no other picture has.
    notes: tuple[str, ...] = ()


def find_copies(keys: list[bytes], labels: np.ndarray, framing: Framing, spec: DataSpec) -> Copies:
    """Among pictures that were decoded."""
    digests = fact_store(framing).get(keys)["pixels"].tolist()
    if spec.copies == "exact":
        return Copies(digests)
    # Sorted, so that the order of the listing decides nothing.
    distinct, first, rows = np.unique(keys, return_index=True, return_inverse=True)
    with mapped_signatures(distinct.tolist(), framing) as signatures:
        near, notes = near_sets(signatures, labels[first], asking=np.ones(len(distinct), bool))
    sets = inseparable(digests, (near[rows] + 1).tolist()).tolist()
    names = dict(sorted(zip(sets, digests, strict=True), reverse=True))  # The lowest digest of each set.
    return Copies([names[number] for number in sets], notes)


def near_sets(signatures: np.ndarray, labels: np.ndarray, asking: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """The number of each picture's set, and notes. Copies are sought of the pictures that are `asking`."""
    with threadpool_limits(1):  # The matrices are tiny, so more threads would only spin.
        links = _links(signatures, asking)
    sets = _connected(links, len(signatures))
    too_large = _fills_a_class(sets, labels)
    if not too_large.any():
        return sets, ()
    note = (
        f"Most of a class is one run of near copies, as from one video or a fixed camera ({too_large.sum():,} "
        "images in all). The run is cut where its images differ most, so scores may be too high. "
        "Add images from other sources."
    )
    return _cut(links, sets, too_large), (note,)


def _links(signatures: np.ndarray, asking: np.ndarray) -> np.ndarray:
    """Rows (pairs, 2) that are near copies, the closest first. They are enough to connect each set."""
    count = len(signatures)
    places = placed(signatures, crop_proof_projection(signatures))
    links = np.empty((0, 2), np.intp)
    gaps = np.empty(0, np.float32)
    sets = np.arange(count)
    for _ in range(_ROUNDS):
        pairs = nearest_pairs(places, sets, asking)
        found = _compare(signatures, pairs)
        links = np.concatenate([links, pairs[found < 1]])
        gaps = np.concatenate([gaps, found[found < 1]])
        sets = _connected(links, count)
        # In a large set, a picture's nearest may all be of that set, and hide more distant copies.
        asking = np.bincount(sets)[sets] > NEIGHBOURS
        if not (found < 1).any() or not asking.any():
            break
    return links[gaps.argsort(kind="stable")]


def _compare(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    meter = Meter("Comparing similar images", len(pairs), quiet_seconds=2)
    found = np.empty(len(pairs), np.float32)
    for start in range(0, len(pairs), _BATCH):
        first, second = signatures["grey"][pairs[start : start + _BATCH].T]
        found[start : start + _BATCH] = mismatches(first, second)
        meter.add(len(first))
    return found


def _connected(links: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return connected_components(graph, directed=False)[1]


def _fills_a_class(sets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which pictures are in a set that is too large to stay whole."""
    pairs, sizes = np.unique([sets, labels], axis=1, return_counts=True)
    numbers, classes = pairs
    filling = sizes > np.maximum(np.bincount(labels)[classes] / 2, ALWAYS_WHOLE)
    return np.isin(sets, numbers[filling])


def _cut(links: np.ndarray, sets: np.ndarray, too_large: np.ndarray) -> np.ndarray:
    """The sets, with those that are too large cut at their weakest links until the parts are small enough.

    A video falls into stretches. Pictures that are all equally alike mostly stay single.
    """
    largest = np.bincount(sets)[sets] // PARTS
    parts = DisjointSet(range(len(sets)))
    full: set[int] = set()
    for one, other in links.tolist():
        roots = {parts[one], parts[other]}
        if len(roots) == 1:
            continue
        size = parts.subset_size(one) + parts.subset_size(other)
        if too_large[one] and (size > largest[one] or roots & full):
            full |= roots
        else:
            parts.merge(one, other)
    return np.array([parts[row] for row in range(len(sets))])
