"""Finds the pictures that are copies of each other."""

from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from raydebias.config.sections import DataSpec
from raydebias.data.decoding import facts_of, mapped_signatures, signature_store
from raydebias.data.likeness import COMPARISON, compared
from raydebias.data.listing import Images
from raydebias.data.neighbours import NEIGHBOURS, crop_proof_projection, nearest_pairs, placed
from raydebias.data.picture_store import content_key, stored_arrays
from raydebias.data.splitting import inseparable
from raydebias.progress import Meter
from raydebias.store import cache

# A set that holds most of a class, and more than this many of its pictures, leaves nothing to test that class on.
ALWAYS_WHOLE = 20
PARTS = 10  # Such a set is cut into at least this many.
# Look-alikes are of one make where so many of their pairs that fit in detail, and this share, have two labels.
FEWEST_MIXED = 3
MIXED = 0.03
MOSTLY = 0.25  # Where this share of the pictures are, so is the rest.
# There a copy's gap is judged by its rival's, the picture's fourth smallest. It must be small in grey levels and
# under this share of that, or else under a smaller share. A picture with no rival has a wider bound.
_MOST_GAP = 1.0
_MOST_RATIO = 0.6
_SURE_RATIO = 0.4
_MOST_GAP_ALONE = 1.3
_RIVAL = 3
VERSION = 1  # Raise this whenever the same signatures would give other sets.
_ROUNDS = 3
_BATCH = 256


def find_copies(
    images: Images, spec: DataSpec, asking: np.ndarray | None = None
) -> tuple[list[bytes], tuple[str, ...]]:
    """A name that each image shares with its copies alone, and notes. They are sought of all, or of those `asking`."""
    digests = facts_of(images)["pixels"].tolist()
    if spec.copies == "exact":
        return digests, ()
    # Sorted, so that the order of the table decides nothing.
    distinct, first, rows = np.unique(images.keys, return_index=True, return_inverse=True)
    labels = images.labels[first]
    asks = np.isin(np.arange(len(distinct)), rows if asking is None else rows[asking])

    def build(folder: Path) -> None:
        with mapped_signatures(distinct.tolist(), images.framing) as signatures:
            sets, notes = near_sets(signatures, labels, asks)
        np.save(folder / "sets.npy", sets)
        np.save(folder / "notes.npy", np.array(notes, str))

    contents = [content_key(array).decode() for array in (distinct, labels, asks)]
    key = cache.digest(VERSION, signature_store(images.framing).folder.name, contents)
    folder = stored_arrays(key, ("sets", "notes"), build)
    sets = inseparable(digests, (np.load(folder / "sets.npy")[rows] + 1).tolist()).tolist()
    names = dict(sorted(zip(sets, digests, strict=True), reverse=True))  # The lowest digest of each set.
    return [names[number] for number in sets], tuple(np.load(folder / "notes.npy").tolist())


def near_sets(signatures: np.ndarray, labels: np.ndarray, asking: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """The number of each picture's set, and notes. Copies are sought of the pictures that are `asking`."""
    with threadpool_limits(1):  # The matrices are tiny, so more threads would only spin.
        links = _links(signatures, labels, asking)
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


def _links(signatures: np.ndarray, labels: np.ndarray, asking: np.ndarray) -> np.ndarray:
    """Rows (pairs, 2) that are near copies, the closest first. They are enough to connect each set."""
    count = len(signatures)
    places = placed(signatures, crop_proof_projection(signatures))
    pairs = np.empty((0, 2), np.intp)
    found = np.empty(0, COMPARISON)
    sets = np.arange(count)
    for _ in range(_ROUNDS):
        new = nearest_pairs(places, sets, asking)
        pairs, first = np.unique(np.concatenate([pairs, new]), axis=0, return_index=True)
        found = np.concatenate([found, _compare(signatures, new)])[first]
        joined = (found["mismatch"] < 1) & ~_merely_alike(pairs, found, labels)
        before, sets = sets, _connected(pairs[joined], count)
        # In a large set, a picture's nearest may all be of that set, and hide more distant copies.
        asking = np.bincount(sets)[sets] > NEIGHBOURS
        if sets.max() == before.max() or not asking.any():
            break
    return pairs[joined][found["mismatch"][joined].argsort(kind="stable")]


def _merely_alike(pairs: np.ndarray, found: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Manufactured parts all share their edges. Among those, a copy must match closely, and better than others do."""
    crowds = _connected(pairs[found["alike"]], len(labels))
    fitting = pairs[np.isfinite(found["mismatch"])]
    matches = np.bincount(crowds[fitting[:, 0]], minlength=len(labels))
    mixed = np.bincount(crowds[fitting[:, 0]], np.not_equal(*labels[fitting].T), len(labels))
    of_one_make = (mixed >= np.maximum(FEWEST_MIXED, MIXED * matches))[crowds]
    of_one_make |= of_one_make.mean() >= MOSTLY
    rivals = _rival_gaps(pairs, found["gap"], len(labels))[pairs].min(axis=1)
    bounds = np.maximum(np.minimum(_MOST_GAP, _MOST_RATIO * rivals), _SURE_RATIO * rivals)
    stands_out = found["gap"] < np.where(np.isinf(rivals), _MOST_GAP_ALONE, bounds)
    return of_one_make[pairs[:, 0]] & ~stands_out


def _rival_gaps(pairs: np.ndarray, gaps: np.ndarray, count: int) -> np.ndarray:
    """For each picture, the gap that has _RIVAL smaller ones. Infinite where fewer pictures fit it."""
    rows = pairs.ravel()
    order = np.lexsort([gaps.repeat(2), rows])
    ranks = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    rivals = np.full(count, np.inf)
    rivals[rows[order[ranks == _RIVAL]]] = gaps[order[ranks == _RIVAL] // 2]
    return rivals


def _compare(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    meter = Meter("Comparing similar images", len(pairs), quiet_seconds=2)
    found = np.empty(len(pairs), COMPARISON)
    for start in range(0, len(pairs), _BATCH):
        first, second = signatures["grey"][pairs[start : start + _BATCH].T]
        found[start : start + _BATCH] = compared(first, second)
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
