"""Finds the pictures that are copies of each other, comparing only the few pairs that lie near."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.fft
import scipy.linalg
import torch
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from raydebias.config.sections import DataSpec
from raydebias.images.decoding.pixels import CHROMA_SIDE, facts_of, mapped_signatures, signature_store
from raydebias.images.decoding.store import content_key, stored_arrays
from raydebias.images.likeness import COMPARISON, compared, view
from raydebias.images.splits import inseparable
from raydebias.images.table import Images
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
NEIGHBOURS = 8
# Beyond its first few neighbours, a picture is compared only with those this near. A crop moves it by about 1.
_ALWAYS_COMPARED = 2
_NEAR = 2.2
_DIMENSIONS = 40
_TREES = 10
_LEAF = 400
_PLACED_AT_ONCE = 2048
_SAMPLE = 1500
_POINTS = 16
_CUT = 0.1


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


def placed(signatures: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """A point for each picture, near those of its copies."""
    whole = np.zeros((1, 2, 2), np.float32)
    batches = (signatures[start : start + _PLACED_AT_ONCE] for start in range(0, len(signatures), _PLACED_AT_ONCE))
    return np.concatenate([_features(batch, whole) @ projection for batch in batches])


def nearest_pairs(places: np.ndarray, sets: np.ndarray, asking: np.ndarray) -> np.ndarray:
    """Rows (pairs, 2): each picture that is `asking`, with its nearest in other sets.

    Only pictures that share a leaf in some tree of a random forest are measured against each other.
    """
    rng = np.random.default_rng(0)
    nearest = np.zeros((len(places), NEIGHBOURS), np.intp)
    distances = np.full(nearest.shape, np.inf, np.float32)
    for _ in range(_TREES):
        for leaf in _leaves(places, np.arange(len(places)), rng):
            rows = leaf[asking[leaf]]
            among = _squared_distances(places[rows], places[leaf])
            among[sets[rows, None] == sets[leaf]] = np.inf
            near, at = torch.from_numpy(among).topk(min(NEIGHBOURS, len(leaf)), largest=False)
            found = leaf[at.numpy()]
            known = (found[:, :, None] == nearest[rows, None]) & np.isfinite(distances[rows, None])
            both = np.hstack([distances[rows], np.where(known.any(axis=2), np.inf, near.numpy())])
            best = both.argsort(axis=1, kind="stable")[:, :NEIGHBOURS]
            nearest[rows] = np.take_along_axis(np.hstack([nearest[rows], found]), best, axis=1)
            distances[rows] = np.take_along_axis(both, best, axis=1)
    worth_it = np.isfinite(distances)
    worth_it[:, _ALWAYS_COMPARED:] &= distances[:, _ALWAYS_COMPARED:] < _NEAR**2
    rows, ranks = np.nonzero(worth_it)
    return np.unique(np.sort([rows, nearest[rows, ranks]], axis=0).T, axis=0)


def _squared_distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Centred first, or rounding would hide the small ones."""
    centre = others.mean(axis=0)
    some = some - centre
    others = others - centre
    distances = (-2 * some) @ others.T
    distances += np.square(some).sum(axis=1, keepdims=True)
    distances += np.square(others).sum(axis=1)
    return distances


def _features(signatures: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """No flip or quarter turn changes them."""
    grey = view(signatures["grey"].astype(np.float32), cuts, _POINTS)
    chroma = [view(plane.astype(np.float32), cuts, CHROMA_SIDE) for plane in signatures["chroma"].swapaxes(0, 1)]
    upright = _layout(grey, chroma)
    turned = _layout(grey.mT, [plane.mT for plane in chroma])
    return np.hstack([upright + turned, np.abs(upright - turned)]) / 2


def _layout(grey: np.ndarray, chroma: list[np.ndarray]) -> np.ndarray:
    """Where a picture is bright, busy and coloured, and how much of each it has. Flips change none of it."""
    down, across = np.abs(np.gradient(grey, axis=(1, 2)))
    parts = []
    for plane, waves in ((grey, 6), (down, 4), (across, 4), (chroma[0], 3), (chroma[1], 3)):
        side = plane.shape[-1]
        spectrum = scipy.fft.dctn(plane, axes=(1, 2), norm="ortho")[:, :waves, :waves] / side
        odd = np.arange(waves) % 2 == 1
        parts.append(np.where(odd | odd[:, None], np.abs(spectrum), spectrum).reshape(len(plane), -1))
        ranked = np.sort(plane.reshape(len(plane), -1), axis=1)
        parts.append(ranked.reshape(len(plane), 8, -1).mean(axis=2))
    return np.concatenate(parts, axis=1)


def crop_proof_projection(signatures: np.ndarray) -> np.ndarray:
    """The directions in which these pictures differ most from each other, for how far crops move them."""
    rng = np.random.default_rng(0)
    sample = signatures[np.sort(rng.integers(len(signatures), size=_SAMPLE))]
    cuts = rng.uniform(-_CUT / 2, _CUT, (_SAMPLE, 2, 2)).astype(np.float32)
    whole = _features(sample, np.zeros_like(cuts))
    moved = _features(sample, cuts) - whole
    # The added variance stands for compression and blur.
    noise = moved.T.astype(float) @ moved / _SAMPLE + 0.05 * np.eye(whole.shape[1])
    _, directions = scipy.linalg.eigh(np.cov(whole.T), noise)
    return (directions[:, -_DIMENSIONS:] / _DIMENSIONS**0.5).astype(np.float32)


def _leaves(places: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    one, other = places[rng.choice(rows, 2, replace=False)]
    order = (places[rows] @ (one - other)).argsort(kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _leaves(places, half, rng)
