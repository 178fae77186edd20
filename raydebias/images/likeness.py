"""Tells a copy from a picture that merely looks alike, once the two are laid over each other.

Two X-rays share their broad shapes, so only fine detail is compared. Every part of the picture has an equal say, so a
stamp or a shared background does not carry a pair. A plain picture, such as a digit, can match another by chance, so
the fewer corners a pair has, the closer it must match.

A pair's `cuts` (2 axes, 2 edges) say what share of a side to cut from each edge: off the first picture where
positive, and off the second where negative.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, laplace

from raydebias.images.decoding.pixels import SIDE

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
Sloped = tuple[np.ndarray, np.ndarray, np.ndarray]
# Whether the axes are swapped, and then the direction of each: every quarter turn and mirror image.
TURNS = tuple(itertools.product((False, True), (1, -1), (1, -1)))
MOST_CUT = 0.16
_COARSEST = 8
_MARGIN = 0.03  # Smoothing sees past a crop's edge in the whole picture alone, so edges never match.
# A pair is dropped as soon as more than this share of its variance stays unexplained.
_MOST_LEFT_AT_FIRST = 0.15
_MOST_LEFT = 0.06
_STEPS = 1024  # Places along a side at which a picture can be sampled.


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


def view(pictures: np.ndarray, cuts: np.ndarray, points: int) -> np.ndarray:
    """What the positive cuts leave of each picture, smoothed and sampled to `points` a side."""
    weights, _ = _samplers(points, pictures.shape[-1])
    places = _places(cuts, points)
    return weights[places[:, 0]] @ pictures @ weights[places[:, 1]].mT


class Overlaid(NamedTuple):
    alike: np.ndarray  # For each pair, whether its broad shapes agree.
    rows: np.ndarray  # The pairs that fit in detail too.
    first: np.ndarray  # The part that both of such a pair show, the same way up.
    second: np.ndarray


def overlaid(first: np.ndarray, second: np.ndarray) -> Overlaid:
    whole = np.zeros((1, 2, 2), np.float32)
    ours = _with_slopes(first, whole, _COARSEST)
    theirs = {False: _with_slopes(second, whole, _COARSEST), True: _with_slopes(second.mT, whole, _COARSEST)}
    tries = []
    for swapped, y, x in TURNS:
        values, down, across = (each[:, ::y, ::x] for each in theirs[swapped])
        tries.append(_step(ours, (values, y * down, x * across), whole))
    all_cuts = np.stack([cuts for cuts, _ in tries])
    all_left = np.stack([left for _, left in tries])
    alike = all_left.min(axis=0) < _MOST_LEFT_AT_FIRST
    rows = np.flatnonzero(alike)
    turns = all_left.argmin(axis=0)[rows]
    cuts = all_cuts[turns, rows]
    first = first[rows]
    second = second[rows]
    for number, (swapped, y, x) in enumerate(TURNS):
        chosen = second[turns == number]
        second[turns == number] = (chosen.mT if swapped else chosen)[:, ::y, ::x]
    for points in (_COARSEST, 12, 16, 24):
        cuts, left = _step(_with_slopes(first, cuts, points), _with_slopes(second, -cuts, points), cuts)
        fits = left < _MOST_LEFT
        rows = rows[fits]
        first = first[fits]
        second = second[fits]
        cuts = cuts[fits]
    return Overlaid(alike, rows, view(first, cuts, SIDE), view(second, -cuts, SIDE))


def _step(ours: Sloped, theirs: Sloped, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better cuts by one Gauss-Newton step, and the share of the variance that should then be left unexplained."""
    count, points, _ = ours[0].shape
    gap = (theirs[0] - ours[0]).reshape(count, points**2, 1)
    down = (ours[1] + theirs[1]) / 2
    across = (ours[2] + theirs[2]) / 2
    along = _inset(points)
    moves = np.stack([down * (1 - along[:, None]), -down * along[:, None], across * (1 - along), -across * along], 1)
    moves = moves.reshape(count, 4, points**2)
    moves -= moves.mean(axis=2, keepdims=True)
    pull = moves @ gap
    step = np.linalg.solve(moves @ moves.mT + np.eye(4, dtype=np.float32) * 0.01, pull)
    left = (np.square(gap).sum(axis=(1, 2)) - (step * pull).sum(axis=(1, 2))) / 2
    return (cuts + step.reshape(count, 2, 2)).clip(-MOST_CUT, MOST_CUT), left


def _with_slopes(pictures: np.ndarray, cuts: np.ndarray, points: int) -> Sloped:
    """The view at a mean of 0 and a length of 1, and how it changes when moved down and across."""
    weights, slopes = _samplers(points, SIDE)
    places = _places(cuts, points)
    columns = weights[places[:, 1]].mT
    rows = weights[places[:, 0]] @ pictures
    values = rows @ columns
    values -= values.mean(axis=(1, 2), keepdims=True)
    scale = 1 / np.sqrt(np.square(values).sum(axis=(1, 2), keepdims=True) + 1)
    down = slopes[places[:, 0]] @ pictures @ columns
    across = rows @ slopes[places[:, 1]].mT
    return values * scale, down * scale, across * scale


def _places(cuts: np.ndarray, points: int) -> np.ndarray:
    start = cuts[..., :1].clip(0)
    length = 1 - start - cuts[..., 1:].clip(0)
    return np.rint((start + length * _inset(points)) * _STEPS).astype(np.intp)


def _inset(points: int) -> np.ndarray:
    return _MARGIN + (1 - 2 * _MARGIN) * _centres(points)


def _centres(points: int) -> np.ndarray:
    return (np.arange(points, dtype=np.float32) + 0.5) / points


@functools.cache
def _samplers(points: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """For each place, Gaussian weights over a side's pixels, and their derivative."""
    places = np.linspace(0, 1, _STEPS + 1)
    weights = np.exp(-0.5 * ((places[:, None] - _centres(side)) * points / 0.6) ** 2)
    weights[weights < 1e-6] = 0  # Arithmetic on subnormal numbers is slow.
    weights /= weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32), np.gradient(weights, places, axis=0).astype(np.float32)
