"""Proposes the few pairs of pictures that are worth comparing, in about linear time."""

from collections.abc import Iterator

import numpy as np
import scipy.fft
import scipy.linalg
import torch

from raydebias.data.alignment import view
from raydebias.data.signatures import CHROMA_SIDE

NEIGHBOURS = 8
# Beyond its first few neighbours, a picture is compared only with those this near. A crop moves it by about 1.
_ALWAYS_COMPARED = 2
_NEAR = 2.2
_DIMENSIONS = 40
_TREES = 10
_LEAF = 400
_BATCH = 2048
_SAMPLE = 1500
_POINTS = 16
_CUT = 0.1


def placed(signatures: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """A point for each picture, near those of its copies."""
    whole = np.zeros((1, 2, 2), np.float32)
    batches = (signatures[start : start + _BATCH] for start in range(0, len(signatures), _BATCH))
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
