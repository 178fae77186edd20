"""Tells a copy from a picture that merely looks alike.

Two X-rays share their broad shapes, so only fine detail is compared. Every part of the picture has an equal say, so a
stamp or a shared background does not carry a pair. A plain picture, such as a digit, can match another by chance, so
the fewer corners a pair has, the closer it must match.
"""

import functools

import numpy as np
from scipy.ndimage import gaussian_filter1d, laplace

from raydebias.data.alignment import overlaid
from raydebias.data.signatures import SIDE

_MOST_MISMATCH = 0.11
FEWEST_CORNERS = 4
_MISMATCH_FOR_A_CORNER = 0.01
# However well the rest matches, this many cells that differ this much show another subject on the same background.
_PATCH_CELLS = 3
_MOST_IN_A_PATCH = 0.4
_CELLS = 8  # Along a side.
_NOISE = 6  # The energy, in squared grey levels, below which a cell counts as blank.
# Of a pair. A `mismatch` under 1 may be a copy. The `gap` is in grey levels, and takes in broad shading too.
COMPARISON = np.dtype([("alike", bool), ("mismatch", np.float32), ("gap", np.float32)])


def compared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A COMPARISON for each pair of signatures' grey pictures."""
    found = np.full(len(first), np.inf, COMPARISON)
    found["alike"], rows, ours, theirs = overlaid(first.astype(np.float32), second.astype(np.float32))
    centred = [each - each.mean(axis=(1, 2), keepdims=True) for each in (ours, theirs)]
    found["gap"][rows] = np.sqrt(np.square(_unexplained(*_levelled(*centred))).mean(axis=(1, 2)))
    allowed = np.minimum((_shared_corners(ours, theirs) - FEWEST_CORNERS) * _MISMATCH_FOR_A_CORNER, _MOST_MISMATCH)
    judged = allowed > 0
    differing, detailed = _by_cell(ours[judged], theirs[judged])
    overall = differing.sum(axis=1) / detailed.sum(axis=1)
    patch = np.sort(differing, axis=1)[:, -_PATCH_CELLS]
    found["mismatch"][rows[judged]] = np.maximum(overall / allowed[judged], patch / _MOST_IN_A_PATCH)
    return found


def _shared_corners(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """About how many cells share edges in more than one direction. A bar or a ring has 3, and a photo 15 to 45."""
    slopes = np.gradient(ours, axis=(1, 2))
    other_slopes = np.gradient(theirs, axis=(1, 2))
    vertical = _cells(slopes[0] * other_slopes[0])
    falling = _cells(slopes[0] * other_slopes[1])
    rising = _cells(slopes[1] * other_slopes[0])
    horizontal = _cells(slopes[1] * other_slopes[1])
    energy = _cells(np.square([*slopes, *other_slopes]).sum(axis=0)) / 2
    floor = 0.1 + 0.001 * energy.mean(axis=(1, 2), keepdims=True)
    spread = 4 * vertical.clip(0) * horizontal.clip(0) - (falling + rising) ** 2
    return (spread.clip(0) / (energy + floor) ** 2).sum(axis=(1, 2))


def _by_cell(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of each cell's detail that differs, and from 0 to 1 whether it has any."""
    ours, theirs = _levelled(_detail(ours), _detail(theirs))
    gap = _unexplained(ours, theirs)
    energy = _cells(ours**2 + theirs**2)
    differing = _cells(gap**2) / (energy + _NOISE)
    detailed = energy / (energy + _NOISE)
    return differing.reshape(-1, _CELLS**2), detailed.reshape(-1, _CELLS**2)


def _levelled(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At one contrast."""
    contrast = (_energy(ours) / _energy(theirs)) ** 0.25
    return ours / contrast, theirs * contrast


def _unexplained(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """What is left of their difference once blur and a slight turn of the camera are allowed for."""
    gap = ours - theirs
    shared = (ours + theirs) / 2
    down, across = np.gradient(shared, axis=(1, 2))
    offsets = np.arange(SIDE, dtype=np.float32) - (SIDE - 1) / 2
    causes = np.stack([down * offsets - across * offsets[:, None], laplace(shared, axes=(1, 2)), shared], axis=1)
    causes = causes.reshape(len(gap), 3, SIDE**2)
    amounts = np.linalg.solve(causes @ causes.mT + np.eye(3, dtype=np.float32), causes @ gap.reshape(-1, SIDE**2, 1))
    return gap - (amounts.mT @ causes).reshape(gap.shape)


def _detail(pictures: np.ndarray) -> np.ndarray:
    return pictures - _smoother() @ pictures @ _smoother().T


def _energy(pictures: np.ndarray) -> np.ndarray:
    return np.square(pictures).sum(axis=(1, 2), keepdims=True) + 1


def _cells(values: np.ndarray) -> np.ndarray:
    """The mean of each cell."""
    width = SIDE // _CELLS
    means = np.eye(_CELLS, dtype=np.float32).repeat(width, axis=1) / width
    return means @ values @ means.T


@functools.cache
def _smoother() -> np.ndarray:
    return gaussian_filter1d(np.eye(SIDE, dtype=np.float32), 1.5, axis=0)
