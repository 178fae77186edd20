"""Draws configs from a settings tree with one of Optuna's samplers."""

import warnings

import numpy as np
import optuna

from raydebias.config.ranges import Tree, draw
from raydebias.config.sections import SearchSpec
from raydebias.store.cache import digest

BLIND_SAMPLERS = ("random", "local")  # They read no scores.
# Parameters in each trial. With all at once, poor values meet and their collapses blur every curve.
CHANGED_LOCALLY = 3


class TrialChooser:
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def number(self, name: str, bounds: Tree) -> float:
        low = bounds["low"]
        high = bounds["high"]
        step = bounds["step"]
        if isinstance(low, int):
            return self.trial.suggest_int(name, low, high, log=bounds["log"], step=step or 1)
        value = self.trial.suggest_float(name, low, high, log=bounds["log"], step=step)
        if step:
            value = float(f"{value:.12g}")  # Steps add up to values such as 0.30000000000000004.
        return float(min(max(value, low), high))

    def option(self, name: str, labels: list[str]) -> str:
        return str(self.trial.suggest_categorical(name, labels))


def sampler_for(study: str, search: SearchSpec, number: int, budget: int) -> optuna.samplers.BaseSampler:
    """A sampler for one trial. Seeding by its number makes a resumed search draw what an unbroken one does."""
    seed = _seed(study, search, number)
    at_random = min(max(budget // 3, 3), 10)
    with warnings.catch_warnings(action="ignore"):
        if search.sampler in BLIND_SAMPLERS:
            return optuna.samplers.RandomSampler(seed)
        if search.sampler == "gp":
            return optuna.samplers.GPSampler(seed=seed, n_startup_trials=at_random)
        return optuna.samplers.TPESampler(n_startup_trials=at_random, multivariate=True, group=True, seed=seed)


def kept_locally(first: Tree, study: str, search: SearchSpec, number: int) -> Tree:
    """The first trial's values that a trial of the `local` sampler keeps. It draws the others at random."""
    names = np.random.default_rng(_seed(study, search, number)).permutation(sorted(first))
    return {name: first[name] for name in names[CHANGED_LOCALLY:].tolist()}


def _seed(study: str, search: SearchSpec, number: int) -> int:
    return int(digest(study, search.seed, number), 16) % 2**32


def draw_config(trial: optuna.Trial, tree: Tree) -> Tree:
    with warnings.catch_warnings(action="ignore"):  # Optuna trims a stepped range's top, and says so.
        return draw(tree, TrialChooser(trial))
