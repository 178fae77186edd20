"""A Gaussian process over trials' scores, which parts each setting's effect from the noise.

Its kernel is a product with a factor `1 - a + a * k` for each input. So an input's `a` is the size of its effect, and
inputs interact as far as each matters. With a few dozen trials this has truer intervals than a length for each input.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit, logit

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
