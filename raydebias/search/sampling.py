"""Draws configs from a settings tree with Optuna's TPE."""

import warnings

import optuna

from raydebias.config.ranges import Tree, draw
from raydebias.store.cache import digest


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


def sampler_for(study: str, seed: int, number: int, budget: int) -> optuna.samplers.BaseSampler:
    """A sampler for one trial. Seeding by its number makes a resumed search draw what an unbroken one does."""
    with warnings.catch_warnings(action="ignore"):
        return optuna.samplers.TPESampler(
            n_startup_trials=min(max(budget // 3, 3), 10),
            multivariate=True,
            group=True,
            seed=int(digest(study, seed, number), 16) % 2**32,
        )


def draw_config(trial: optuna.Trial, tree: Tree) -> Tree:
    with warnings.catch_warnings(action="ignore"):  # Optuna trims a stepped range's top, and says so.
        return draw(tree, TrialChooser(trial))
