"""How much one method gains over another on the test images. It measures, and chooses nothing."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from scipy.stats import bootstrap, t

from raydebias.maths.scorecard import score
from raydebias.store import layout
from raydebias.store.findings import FindingsSummary
from raydebias.store.folder import Folder
from raydebias.store.tables import ResultRow
from raydebias.wording.statement import counted
from raydebias.wording.verdict import Gain

Z_95 = 1.96
RESAMPLES = 2000
FEWEST_IMAGES = 10

Predicted = dict[str, np.ndarray]


class Runs(NamedTuple):
    """One method's final runs."""

    correct: np.ndarray  # (run, test image)
    seeded: bool


def read_tested(out: Folder, model: str) -> Predicted:
    """A final run's columns for each test image. Empty where its folder lacks them."""
    data = (out / model).read(layout.TESTED)
    return dict(np.load(io.BytesIO(data))) if data else {}


def runs_of(tested: Sequence[Predicted], seeded: bool) -> Runs:
    return Runs(np.stack([each["predictions"] == each["labels"] for each in tested]), seeded)


def knows_bias(test: Predicted) -> bool:
    return score(test["labels"] >= 0, test["labels"], test["bias"]).knows_bias


def measure_gain(test: Predicted, base: Runs, rival: Runs, findings: FindingsSummary) -> Gain | None:
    """`test` is of any of the runs."""
    if knows_bias(test) or not findings.evidence:
        return gain_over_groups(test, base, rival)
    conflicts = test["hard"]
    if not conflicts.any() or conflicts.all():
        return None
    where = f"on the {counted(int(conflicts.sum()), 'test image')} that seem to contradict the shortcut"
    gain = _gain(base, rival, conflicts, np.zeros(len(conflicts), int), test["units"], where)
    return _with_cost(gain, rival.correct[:, ~conflicts].mean() - base.correct[:, ~conflicts].mean(), findings)


def gain_over_groups(test: Predicted, base: Runs, rival: Runs) -> Gain:
    """Of class and bias value where those are known, and else of class alone."""
    labels = test["labels"]
    units = test["units"]
    if not knows_bias(test):
        where = f"on the {counted(len(labels), 'test image')}, with every class counting the same"
        return _gain(base, rival, labels >= 0, labels, units, where, each_group=False)
    # A class's images with no bias value are a group too. A few of them count only for the worst group.
    (_, values), groups = np.unique([labels, test["bias"]], axis=1, return_inverse=True)
    used = (values >= 0) | (_units_in(groups, units) >= FEWEST_IMAGES)
    where = f"in the mean over the test images' {used.sum()} groups of class and bias value"
    gain = _gain(base, rival, used[groups], groups, units, where)
    before, after = (fmean(score(run, groups).worst.accuracy for run in runs.correct) for runs in (base, rival))
    return replace(gain, worst=(before, after))


def _gain(
    base: Runs,
    rival: Runs,
    rows: np.ndarray,
    groups: np.ndarray,
    units: np.ndarray,
    where: str,
    each_group: bool = True,
) -> Gain:
    """In the mean over `groups` of some rows. An interval needs enough units: in `each_group`, or else in all."""
    _, groups = np.unique(groups[rows], return_inverse=True)
    units = units[rows]
    scores = [[score(run[rows], groups).group_mean for run in runs.correct] for runs in (base, rival)]
    gain = Gain(fmean(scores[0]), fmean(scores[1]), None, where, _seeds(base, rival))
    if (_units_in(groups, units).min() if each_group else len(np.unique(units))) < FEWEST_IMAGES:
        return gain
    changes = rival.correct[:, rows].mean(axis=0) - base.correct[:, rows].mean(axis=0)
    _, low, high = paired_interval(changes, groups, units)
    return _with_interval(gain, gain.points - low, high - gain.points, scores)


def _seeds(*sides: Runs) -> Literal["covered", "one", "none"]:
    counts = [len(runs.correct) for runs in sides if runs.seeded]
    if not counts:
        return "none"
    return "covered" if min(counts) > 1 else "one"


def _with_interval(gain: Gain, below: float, above: float, scores: list[list[float]]) -> Gain:
    """`below` and `above` are the margins that the images leave. The luck of the seeds adds to them."""
    margin = seed_margin(scores)
    low = max(gain.points - math.hypot(below, margin), -1)
    high = min(gain.points + math.hypot(above, margin), 1)
    return replace(gain, interval=(low, high))


def seed_margin(scores: list[list[float]]) -> float:
    """Half the width of Welch's 95% interval for the difference of two methods' means over their runs."""
    variances = [(float(np.var(runs, ddof=1)) / len(runs), len(runs) - 1) for runs in scores if len(runs) > 1]
    total = sum(variance for variance, _ in variances)
    if total < 1e-18:
        return 0
    freedom = total**2 / sum(variance**2 / count for variance, count in variances)
    return float(t.ppf(0.975, freedom) * math.sqrt(total))


def paired_interval(changes: np.ndarray, groups: np.ndarray, units: np.ndarray) -> tuple[float, float, float]:
    """The mean over groups of the mean change, and its 95% interval. Whole units are resampled."""
    _, groups = np.unique(groups, return_inverse=True)
    _, units = np.unique(units, return_inverse=True)
    count = int(units.max()) + 1

    def mean_change(drawn: np.ndarray) -> float:
        weights = np.bincount(drawn.astype(int), minlength=count)[units]
        sizes = np.bincount(groups, weights)
        return float(np.mean(np.bincount(groups, weights * changes)[sizes > 0] / sizes[sizes > 0]))

    with warnings.catch_warnings(action="ignore"):  # Two models may agree on every image.
        found = bootstrap(
            (np.arange(count),), mean_change, n_resamples=RESAMPLES, batch=50, method="percentile", random_state=0
        )
    return mean_change(np.arange(count)), found.confidence_interval.low, found.confidence_interval.high


def _units_in(groups: np.ndarray, units: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique([groups, units], axis=1)[0])


def _with_cost(gain: Gain, cost: float, findings: FindingsSummary) -> Gain:
    balance = findings.balance  # The weight of the conflicts against the rest.
    return replace(gain, cost=float(cost), outweighed=bool(balance * gain.points + (1 - balance) * cost <= 0))


def unpaired_gain(base: list[ResultRow], rival: list[ResultRow], findings: FindingsSummary) -> Gain | None:
    """From accuracies alone, where predictions are lacking. Agresti and Caffo's interval suits few images."""
    labelled = bool(base[0].test_conflicting_images and base[0].test_aligned_images)
    conflicts = "test_conflicting" if labelled else "test_hard"
    rest = "test_aligned" if labelled else "test_easy"
    count = base[0].column(f"{conflicts}_images")
    if not count or not base[0].column(f"{rest}_images"):
        return None
    scores = [[row.column(f"{conflicts}_accuracy") for row in runs] for runs in (base, rival)]
    before, after = (fmean(row.column(f"{rest}_accuracy") for row in runs) for runs in (base, rival))
    where = (
        f"on the {counted(count, 'test image')} that {'contradict' if labelled else 'seem to contradict'} the shortcut"
    )
    seeds: Literal["covered", "one"] = "covered" if min(len(base), len(rival)) > 1 else "one"
    gain = _with_cost(Gain(fmean(scores[0]), fmean(scores[1]), None, where, seeds), after - before, findings)
    if count < FEWEST_IMAGES:
        return gain
    smoothed = [(accuracy * count + 1) / (count + 2) for accuracy in (gain.before, gain.after)]
    margin = Z_95 * math.sqrt(2 * fmean(value * (1 - value) for value in smoothed) / (count + 2))
    return _with_interval(gain, margin, margin, scores)
