"""What a method's trials show: which of them is best, and how the score goes with each parameter.

Its kernel is a product with a factor `1 - a + a * k` for each input. So an input's `a` is the size of its effect, and
inputs interact as far as each matters. With a few dozen trials this has truer intervals than a length for each input.

One surface is fitted to the validation scores of all its studies that differ only in the bias ratio.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit, logit

from raydebias.config.plan import RATIOS
from raydebias.config.ranges import Tree, describe, is_choice, is_group, is_range, join
from raydebias.store.output import StudyEntry
from raydebias.store.tables import TrialRow, in_effect

LENGTH = 1.1  # Of the Matérn kernel, where an input goes from 0 to 1.
APART = 100  # Inputs this far apart have nothing in common, as two choices have not.
# Scores are fitted as logits, since poor settings scatter more than good ones. The margin keeps 0 and 1 finite.
MARGIN = 0.01
# The means and standard deviations of normal priors, for scores that have the variance 1.
EFFECT_PRIOR = (-3.0, 1.5)  # On the logit of `a`.
SIGNAL_PRIOR = (3.0, 1.0)  # On the logarithm of a variance, like the next.
NOISE_PRIOR = (-2.0, 1.5)
STUDY_NOISE_PRIOR = (0.0, 0.6)  # On how far one study's noise lies from the others'.
LEAST_NOISE = 1e-4  # Trials with equal settings have equal scores, which no kernel alone could be solved for.
WARM_UP_SWEEPS = 20
SAMPLES = 40
FEWEST_TRIALS = 8  # With fewer, an effect cannot be told from noise.
MOST_TRIALS = 240  # A fit costs the cube of their number.
ALWAYS_FITTED = 3
POINTS = 9  # Along a range.
ERRORS = 1.96  # Standard errors, for 95%.
LEAD_ERRORS = 1.645  # The same on one side.
NEGLIGIBLE = 0.002  # A smaller lead is a tie, however sure it is.


class Estimate(NamedTuple):
    """Of the scores at some points, as a normal distribution of their logits."""

    mean: np.ndarray
    covariance: np.ndarray

    def scores(self, errors: float = 0) -> np.ndarray:
        """That many standard errors above the mean."""
        return _as_scores(self.mean + errors * np.sqrt(self.covariance.diagonal().clip(min=0)))

    def leads(self, best: int, errors: float = 0) -> np.ndarray:
        """One point's lead in score over each, that many standard errors above the mean."""
        variances = self.covariance.diagonal()
        error = np.sqrt((variances + variances[best] - 2 * self.covariance[best]).clip(min=0))
        return _as_scores(self.mean[best]) - _as_scores(self.mean - errors * error)


def _as_scores(logits: np.ndarray) -> np.ndarray:
    return ((expit(logits) - MARGIN) / (1 - 2 * MARGIN)).clip(0, 1)


class Surface:
    def __init__(self, inputs: np.ndarray, studies: np.ndarray, scores: np.ndarray) -> None:
        """`studies` numbers each trial's study from 0. Each has a level and a noise of its own."""
        logits = logit(MARGIN + (1 - 2 * MARGIN) * scores.clip(0, 1))
        self._inputs = inputs
        self._studies = studies
        self._levels = np.bincount(studies, logits) / np.bincount(studies)
        centred = logits - self._levels[studies]
        self._scale = max(centred.std(), 1e-9)
        self._targets = centred / self._scale
        self._unlike = _unlikeness(inputs, inputs)
        priors = [EFFECT_PRIOR] * inputs.shape[1] + [STUDY_NOISE_PRIOR] * len(self._levels)
        means, deviations = np.array([*priors, NOISE_PRIOR, SIGNAL_PRIOR]).T

        def log_posterior(settings: np.ndarray) -> float:
            factor = self._factor(settings)
            misfit = self._targets @ cho_solve(factor, self._targets) + np.square((settings - means) / deviations).sum()
            return -float(misfit / 2 + np.log(factor[0].diagonal()).sum())

        self._samples = [(each, self._factor(each)) for each in _metropolis(log_posterior, means, deviations)]

    def estimate(self, inputs: np.ndarray, study: int) -> Estimate:
        from_trials = _unlikeness(inputs, self._inputs)
        from_each_other = _unlikeness(inputs, inputs)
        means = []
        covariances = []
        for settings, factor in self._samples:
            across = self._kernel(settings, from_trials, self._studies == study)
            means.append(across @ cho_solve(factor, self._targets))
            covariances.append(self._kernel(settings, from_each_other, np.True_) - across @ cho_solve(factor, across.T))
        covariance = np.mean(covariances, axis=0) + np.cov(means, rowvar=False)
        return Estimate(self._levels[study] + self._scale * np.mean(means, axis=0), self._scale**2 * covariance)

    def _kernel(self, settings: np.ndarray, unlike: np.ndarray, same_study: np.ndarray | np.bool_) -> np.ndarray:
        effects = expit(settings[: len(unlike), None, None])
        return np.exp(settings[-1]) * (1 - effects * unlike).prod(axis=0) + same_study

    def _factor(self, settings: np.ndarray) -> tuple[np.ndarray, bool]:
        noises = np.exp(settings[-2] + settings[len(self._unlike) : -2])
        kernel = self._kernel(settings, self._unlike, self._studies[:, None] == self._studies)
        return cho_factor(kernel + np.diag(LEAST_NOISE + noises[self._studies]))


def _metropolis(log_density: Callable[[np.ndarray], float], start: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """Samples of the kernel's settings. The likeliest alone would take some of the noise for effects."""
    rng = np.random.default_rng(0)
    current = start
    density = log_density(current)
    samples = []
    for _ in range(WARM_UP_SWEEPS + SAMPLES):
        for move in np.diag(steps * rng.normal(size=len(steps))):
            proposed = log_density(current + move)
            if proposed - density > np.log(rng.random()):
                current = current + move
                density = proposed
        samples.append(current)
    return samples[WARM_UP_SWEEPS:]


def _unlikeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One less the Matérn 5/2 kernel, as (input, row of the first, row of the second)."""
    distance = np.sqrt(5) * np.abs(first.T[:, :, None] - second.T[:, None, :]) / LENGTH
    return 1 - (1 + distance + distance**2 / 3) * np.exp(-distance)


class Point(NamedTuple):
    value: Any
    score: float
    low: float
    high: float
    ties: bool  # With the best point of its curve.
    most_lost: float  # Against that point, at the end of the interval.


@dataclass(frozen=True)
class Axis:
    """A searched parameter: a range, plain choices, or both, as where 0 is a choice beside a range."""

    key: str
    bounds: Tree | None
    choices: list[Any]  # Those that trials drew.
    takes_null: bool = False  # As a choice. Otherwise a null means that a trial did not use the parameter.

    def read(self, row: TrialRow) -> Any:
        """A trial's value. Lists and a chosen null become text."""
        value = row.column(self.key)
        if isinstance(value, list) or (value is None and self.takes_null):
            return describe(value)
        if isinstance(value, str) and self.bounds:  # A stored column that mixes text and numbers is all text.
            with contextlib.suppress(ValueError):
                return float(value)
        return value

    def in_range(self, value: Any) -> bool:
        if not self.bounds or type(value) not in (int, float):
            return False
        return bool(self.bounds["low"] <= value <= self.bounds["high"])

    def inputs(self, value: Any) -> list[float]:
        """For the surface: the value's place in the range, and which choice it is."""
        inputs = []
        if self.bounds:
            inputs.append(self._place(value) if self.in_range(value) else 0.5)
        if self.choices:
            inputs.append(APART * (self.choices.index(value) if value in self.choices else -1))
        return inputs

    def _place(self, value: float) -> float:
        assert self.bounds
        ends = np.array([self.bounds["low"], value, self.bounds["high"]])
        low, at, high = np.log(ends) if self.bounds["log"] else ends
        return float((at - low) / (high - low))

    def values(self) -> list[Any]:
        """Those at which its curve is given."""
        if not self.bounds:
            return self.choices
        low, high, step = (self.bounds[name] for name in ("low", "high", "step"))
        spread = np.geomspace(low, high, POINTS) if self.bounds["log"] else np.linspace(low, high, POINTS)
        digits = 3 + max(math.floor(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
        if step:
            spread = low + step * np.floor((spread - low) / step + 1e-9)
            digits = 12
        inner = [round(value) if isinstance(low, int) else float(f"{value:.{digits}g}") for value in spread.tolist()]
        return list(dict.fromkeys([*self.choices, *(min(max(value, low), high) for value in inner)]))


class Curve(NamedTuple):
    axis: Axis
    points: list[Point]


def bias_ratio(entry: StudyEntry) -> float:
    """0 where the matrix varies none."""
    return next((entry.cell[key] or 0 for key in RATIOS if key in entry.cell), 0)


def families(entries: Mapping[str, StudyEntry]) -> list[list[str]]:
    """The studies' names, in groups of one label whose cells differ only in the bias ratio."""
    found: dict[str, list[str]] = {}
    for name, entry in entries.items():
        rest = {key: value for key, value in entry.cell.items() if key not in RATIOS}
        found.setdefault(repr((entry.label, rest)), []).append(name)
    return list(found.values())


class Effects:
    def __init__(self, entries: Mapping[str, StudyEntry], trials: Mapping[str, Sequence[TrialRow]]) -> None:
        """Of one family, by its studies' names. Being pruned is one more input, since it lowers a score."""
        self._trials = {}
        for name in sorted(entries, key=lambda name: bias_ratio(entries[name])):
            scored = [row for row in trials[name] if row.objective is not None]
            if scored:
                self._trials[name] = scored
        entry = next(iter(entries.values()))
        self._method = entry.method
        rows = [(name, row) for name, scored in self._trials.items() for row in scored]
        self._axes = [_axis(entry, key, (row for _, row in rows)) for key in entry.searched]
        self._surface = None
        varies = any(len({row.objective for row in scored}) > 1 for scored in self._trials.values())
        if len(rows) >= FEWEST_TRIALS and varies:
            stride = math.ceil(len(rows) / MOST_TRIALS)
            rows = [(name, row) for name, scored in self._trials.items() for row in _thinned(scored, stride)]
            inputs = np.array([self._inputs(name, self._settings(row), row.state == "pruned") for name, row in rows])
            studies = np.array([self._number(name) for name, _ in rows])
            self._surface = Surface(inputs, studies, np.array([row.objective for _, row in rows]))

    def winner(self, study: str, leaders: Sequence[int], defaults: int | None) -> int:
        """Of the trials with the best scores, by their numbers, the one that is best once the noise is taken off.

        The trial that has the method's `defaults` wins unless that one is clearly better.
        """
        if self._surface is None:
            return leaders[0]
        by_number = {row.number: row for row in self._trials[study]}
        numbers = list(leaders) if defaults is None else [*leaders, defaults]
        estimate = self._estimate(study, [self._settings(by_number[number]) for number in numbers])
        best = int(estimate.mean.argmax())
        if defaults is not None and _ties(estimate, best, LEAD_ERRORS)[-1]:
            return defaults
        return numbers[best]

    def curves(self, study: str, winner: int) -> list[Curve]:
        """Each parameter varies while the others are the winner's, or else those of the best trial that used it."""
        if self._surface is None or study not in self._trials:
            return []
        rows = sorted(self._trials[study], key=lambda row: -(row.objective or 0))[:MOST_TRIALS]
        means = self._estimate(study, [self._settings(row) for row in rows]).mean
        order = sorted(range(len(rows)), key=lambda at: (rows[at].number != winner, -means[at]))
        ranked = [self._settings(rows[at]) for at in order]
        curves = [self._curve(study, axis, ranked) for axis in self._axes]
        return [curve for curve in curves if len(curve.points) > 1]

    def _curve(self, study: str, axis: Axis, ranked: list[Tree]) -> Curve:
        used = [each for each in ranked if each[axis.key] is not None]
        start = next((each for each in used if axis.in_range(each[axis.key]) or not axis.bounds), None)
        if start is None:
            return Curve(axis, [])
        is_kind = axis.key.endswith(".kind")
        values = [value for value in axis.values() if not is_kind or any(each[axis.key] == value for each in used)]
        changed = [in_effect(self._method, _changed(start, axis.key, value, used)) for value in values]
        estimate = self._estimate(study, changed)
        best = int(estimate.mean.argmax())
        scores = (estimate.scores(errors).tolist() for errors in (0, -ERRORS, ERRORS))
        columns = (values, *scores, _ties(estimate, best).tolist(), estimate.leads(best, ERRORS).tolist())
        return Curve(axis, [Point(*point) for point in zip(*columns, strict=True)])

    def _estimate(self, study: str, settings: Iterable[Tree]) -> Estimate:
        assert self._surface is not None
        return self._surface.estimate(np.array([self._inputs(study, each) for each in settings]), self._number(study))

    def _settings(self, row: TrialRow) -> Tree:
        return {axis.key: axis.read(row) for axis in self._axes}

    def _number(self, study: str) -> int:
        return list(self._trials).index(study)

    def _inputs(self, study: str, settings: Tree, pruned: bool = False) -> list[float]:
        ratio = self._number(study) / max(len(self._trials) - 1, 1)
        return [ratio, float(pruned), *(place for axis in self._axes for place in axis.inputs(settings.get(axis.key)))]


def _thinned(rows: list[TrialRow], stride: int) -> list[TrialRow]:
    """The best few, among which is the winner, and an even share of the others."""
    best = [row.number for row in sorted(rows, key=lambda row: -(row.objective or 0))[:ALWAYS_FITTED]]
    return [row for at, row in enumerate(rows) if at % stride == 0 or row.number in best]


def _ties(estimate: Estimate, best: int, errors: float = ERRORS) -> np.ndarray:
    return (estimate.leads(best, -errors) <= 0) | (estimate.leads(best) < NEGLIGIBLE)


def _changed(settings: Tree, key: str, value: Any, ranked: list[Tree]) -> Tree:
    """Another kind brings parameters of its own, which are those of the best trial that drew it."""
    if key.endswith(".kind") and settings[key] != value:
        donor = next(each for each in ranked if each[key] == value)
        return settings | {name: own for name, own in donor.items() if name.startswith(key.removesuffix("kind"))}
    return settings | {key: value}


def _axis(entry: StudyEntry, key: str, rows: Iterable[TrialRow]) -> Axis:
    options = [node for name, node in _options(entry.settings["methods"][entry.label]) if name == key]
    ranges = [node for node in options if is_range(node) and node["low"] < node["high"]]
    bounds = None
    if ranges:  # Several branches may each have one.
        ends = {"low": min(node["low"] for node in ranges), "high": max(node["high"] for node in ranges)}
        bounds = ranges[0] | ends | {"log": all(node["log"] for node in ranges)}
    axis = Axis(key, bounds, [], None in options)
    choices = [value for value in set(map(axis.read, rows)) - {None} if not axis.in_range(value)]
    return replace(axis, choices=sorted(choices, key=lambda value: (isinstance(value, str), value)))


def _options(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key's ranges and plain values, in any branch."""
    if is_choice(node):
        for option in node["choices"]:
            yield from _options(option, key)
    elif is_group(node):
        for name, child in node.items():
            yield from _options(child, join(key, name))
    else:
        yield key, node
