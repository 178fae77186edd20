"""How much one model gains over another on the test images. It measures, and chooses nothing."""

import io
import math
import warnings
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.stats import bootstrap

from raydebias.store import layout
from raydebias.store.findings import FindingsSummary
from raydebias.store.folder import Folder
from raydebias.store.rows import ResultRow

Z_95 = 1.96
RESAMPLES = 2000
FEWEST_IMAGES = 10
# With fewer known bias values, and those in the minority, the proxy's errors are the better measure.
ENOUGH_KNOWN = 100


@dataclass(frozen=True)
class Gain:
    points: float
    low: float
    high: float
    where: str  # What was measured, to follow the figures.
    enough: bool  # Whether it rests on enough images for its interval to hold.
    outweighed: bool = False  # Whether it costs more on the other images.

    def __str__(self) -> str:
        low = 100 * self.low
        high = 100 * self.high
        return f"{100 * self.points:+.1f} points (95% interval {low:+.1f} to {high:+.1f}) {self.where}"


def paired_interval(changes: np.ndarray, groups: np.ndarray, units: np.ndarray) -> tuple[float, float, float]:
    """The mean over groups of the mean change, and its 95% interval. Whole units are resampled."""
    _, groups = np.unique(groups, return_inverse=True)
    _, units = np.unique(units, return_inverse=True)
    count = int(units.max()) + 1

    def mean_change(drawn: np.ndarray) -> float:
        weights = np.bincount(drawn.astype(int), minlength=count)[units]
        sizes = np.bincount(groups, weights)
        return float(np.mean(np.bincount(groups, weights * changes)[sizes > 0] / sizes[sizes > 0]))

    if count < 2:
        return mean_change(np.arange(count)), -1, 1
    with warnings.catch_warnings(action="ignore"):  # Two models may agree on every image.
        found = bootstrap(
            (np.arange(count),), mean_change, n_resamples=RESAMPLES, batch=50, method="percentile", random_state=0
        )
    return mean_change(np.arange(count)), found.confidence_interval.low, found.confidence_interval.high


def read_tested(out: Folder, model: str) -> dict[str, np.ndarray]:
    """A final run's columns for each test image. Empty where its folder lacks them."""
    data = (out / model).read(layout.TESTED)
    return dict(np.load(io.BytesIO(data))) if data else {}


def measure_gain(out: Folder, base: ResultRow, rival: ResultRow, findings: FindingsSummary) -> Gain | None:
    """Between two final runs of one matrix cell."""
    balance = findings.balance  # The weight of the conflicts against the rest.
    test = read_tested(out, str(base.model))
    other = read_tested(out, str(rival.model))
    if not test or not other:
        return _unpaired(base, rival, balance)
    if _knows_bias(test) or not findings.evidence:
        return gain_over_groups(test, other)
    units = test["units"]
    changes = _changes(test, other)
    conflicts = test["hard"]
    if not conflicts.any() or conflicts.all():
        return None
    points, low, high = paired_interval(changes[conflicts], conflicts[conflicts], units[conflicts])
    cost = float(changes[~conflicts].mean())
    enough = len(np.unique(units[conflicts])) >= FEWEST_IMAGES
    where = _on_subset(False, int(conflicts.sum()), int((~conflicts).sum()), cost)
    return Gain(points, low, high, where, enough, _is_outweighed(points, cost, balance))


def gain_over_groups(test: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> Gain:
    """Of class and bias value where those are known, and else of class alone."""
    changes = _changes(test, other)
    if _knows_bias(test):
        return _over_groups(test, other, changes)
    labels = test["labels"]
    units = test["units"]
    where = f"in class-balanced accuracy on the {len(labels):,} test images"
    return Gain(*paired_interval(changes, labels, units), where, len(np.unique(units)) >= FEWEST_IMAGES)


def _changes(test: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> np.ndarray:
    return (other["predictions"] == test["labels"]).astype(float) - (test["predictions"] == test["labels"])


def _knows_bias(test: dict[str, np.ndarray]) -> bool:
    known = test["bias"] >= 0
    return bool(known.sum() >= min(len(known) / 2, ENOUGH_KNOWN))


def _is_outweighed(points: float, cost: float, balance: float) -> bool:
    return balance * points + (1 - balance) * cost <= 0


def _over_groups(test: dict[str, np.ndarray], other: dict[str, np.ndarray], changes: np.ndarray) -> Gain:
    """A class's images with no bias value are a group too. A few of them count only for the worst group."""
    labels = test["labels"]
    units = test["units"]
    (_, values), groups = np.unique([labels, test["bias"]], axis=1, return_inverse=True)
    sizes = np.bincount(np.unique([groups, units], axis=1)[0])
    counted = (values >= 0) | (sizes >= FEWEST_IMAGES)
    before = 100 * _worst_accuracy(test["predictions"] == labels, groups)
    after = 100 * _worst_accuracy(other["predictions"] == labels, groups)
    where = (
        f"in mean test accuracy over the {counted.sum()} groups of class and bias value, "
        f"and the worst group goes from {before:.1f} to {after:.1f}"
    )
    rows = counted[groups]
    enough = bool(sizes[counted].min() >= FEWEST_IMAGES)
    return Gain(*paired_interval(changes[rows], groups[rows], units[rows]), where, enough)


def _worst_accuracy(correct: np.ndarray, groups: np.ndarray) -> float:
    return float(np.min(np.bincount(groups, correct) / np.bincount(groups)))


def _on_subset(labelled: bool, count: int, others: int, change: float) -> str:
    which = "that contradict the shortcut" if labelled else "that the proxy gets wrong (an estimate)"
    return f"on the {count:,} test images {which}, and {100 * change:+.1f} on the other {others:,}"


def _unpaired(base: ResultRow, rival: ResultRow, balance: float) -> Gain | None:
    """From accuracies alone, where predictions are lacking. Agresti and Caffo's interval suits few images."""
    labelled = bool(base.test_conflicting_images and base.test_aligned_images)
    conflicts = "test_conflicting" if labelled else "test_hard"
    rest = "test_aligned" if labelled else "test_easy"
    count = base.column(f"{conflicts}_images")
    others = base.column(f"{rest}_images")
    if not count or not others:
        return None
    points = rival.column(f"{conflicts}_accuracy") - base.column(f"{conflicts}_accuracy")
    cost = rival.column(f"{rest}_accuracy") - base.column(f"{rest}_accuracy")
    smoothed = [(row.column(f"{conflicts}_accuracy") * count + 1) / (count + 2) for row in (base, rival)]
    margin = Z_95 * math.sqrt(2 * fmean(value * (1 - value) for value in smoothed) / (count + 2))
    low = max(points - margin, -1)
    high = min(points + margin, 1)
    where = _on_subset(labelled, count, others, cost)
    return Gain(points, low, high, where, count >= FEWEST_IMAGES, _is_outweighed(points, cost, balance))
