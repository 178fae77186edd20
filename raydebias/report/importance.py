"""Which searched parameters mattered, as Optuna judges from the complete trials."""

import warnings
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from raydebias.config.ranges import Tree, is_choice, is_range, join
from raydebias.report.summary import Entry

MIN_TRIALS = 4


def _ranges(node: Any, key: str = "") -> Iterator[tuple[str, Tree]]:
    if is_range(node):
        yield key, node
    elif is_choice(node):
        for option in node["choices"]:
            yield from _ranges(option, key)
    elif isinstance(node, dict):
        for name, child in node.items():
            yield from _ranges(child, join(key, name))


def is_logarithmic(entry: Entry, key: str) -> bool:
    return any(name == key and node["log"] for name, node in _ranges(entry.study.settings["methods"][entry.label]))


def _distribution(entry: Entry, key: str, values: list[Any]) -> BaseDistribution:
    if all(type(value) in (int, float) for value in values):
        return FloatDistribution(min(values), max(values), log=min(values) > 0 and is_logarithmic(entry, key))
    return CategoricalDistribution(list(dict.fromkeys(values)))


def importances(entry: Entry) -> dict[str, float]:
    """Shares that sum to 1, or nothing where the trials are too few. A nested range counts where it was drawn."""
    rows = [row for row in entry.trials if row.state == "complete"]
    values = {key: [row.column(key) for row in rows if row.column(key) is not None] for key in entry.study.searched}
    known = {key: _distribution(entry, key, drawn) for key, drawn in values.items() if len(set(drawn)) > 1}
    if len(rows) < MIN_TRIALS or not known or len({row.objective for row in rows}) < 2:
        return {}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            study = optuna.create_study(direction="maximize")
            for row in rows:
                drawn = {key: row.column(key) for key in known if row.column(key) is not None}
                own = {key: known[key] for key in drawn}
                study.add_trial(optuna.create_trial(params=drawn, distributions=own, value=row.objective))
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
            return optuna.importance.get_param_importances(study, evaluator=evaluator)
    finally:
        optuna.logging.set_verbosity(verbosity)
