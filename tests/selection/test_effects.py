"""Curves and winners, on made-up scores whose true curves are known."""

import math

import numpy as np
import pytest

from raydebias.config.ranges import draw, flatten, middle_point, searched_keys
from raydebias.config.sections import SearchSpec
from raydebias.search.study import kept_locally
from raydebias.selection.effects import Effects, families
from raydebias.store.output import StudyEntry
from raydebias.store.tables import TrialRow, in_effect


def between(low, high, log=False, step=None):
    return {"low": low, "high": high, "log": log, "step": step}


TREE = {
    "gamma": between(0.5, 0.99),
    "zeta": between(0.1, 10.0, log=True),
    "mixing": {"kind": "beta", "alpha": between(0.2, 5.0, log=True), "beta": between(0.2, 5.0, log=True)},
    "pairs": {"kind": "contradicting", "temperature": between(0.02, 2.0, log=True), "q": between(0.0, 1.0)},
    "train": {"lr": between(3e-3, 3e-2, log=True), "weight_decay": between(0.01, 1.0, log=True)},
}
# The level and the noise of the main search's scores.
RATIOS = {0.95: (0.94, 0.007), 0.98: (0.92, 0.01), 0.99: (0.88, 0.015)}
# At their worst they cost 6, 8 and 6 points.
LOSSES = {
    "gamma": lambda value: 0.7 * (value - 0.7) ** 2,
    "zeta": lambda value: 0.05 * max(math.log10(value) + 0.3, 0) ** 2,
    "train.lr": lambda value: 0.1 * math.log10(value / 0.017) ** 2,
}
DRAWS = 20


class Chooser:
    def __init__(self, rng):
        self.rng = rng

    def number(self, name, bounds):
        low, high = bounds["low"], bounds["high"]
        if isinstance(low, int):
            return int(self.rng.choice(range(low, high + 1, bounds["step"] or 1)))
        return float(np.exp(self.rng.uniform(*np.log([low, high]))) if bounds["log"] else self.rng.uniform(low, high))

    def option(self, name, labels):
        return labels[self.rng.integers(len(labels))]


def truth(settings, ratio):
    return RATIOS[ratio][0] - sum(loss(settings[key]) for key, loss in LOSSES.items())


def entry(tree, label="x", **cell):
    settings = {"methods": {label: tree}}
    about = {"label": label, "method": "meta_mixup", "searched": searched_keys(tree)}
    return StudyEntry.model_construct(**about, cell=cell, settings=settings)


def made_up(seed, score=truth, tree=TREE, count=16, local=True):
    """With trials drawn as the `local` sampler draws them, or else at random."""
    rng = np.random.default_rng(seed)
    entries, trials = {}, {}
    for ratio, (_, noise) in RATIOS.items():
        entries[ratio] = entry(tree, **{"data.bias_ratio": ratio})
        trials[ratio] = []
        for number in range(count):
            settings = flatten(in_effect("meta_mixup", draw(tree, Chooser(rng))))
            if local:
                first = middle_point(tree)
                settings |= kept_locally(first, str(ratio), SearchSpec(seed=seed), number) if number else first
            objective = score(settings, ratio) + rng.normal(0, noise)
            about = {"label": "x", "method": "x", "state": "complete", "number": number}
            trials[ratio].append(TrialRow(**about, objective=objective, **settings))
    return Effects(entries, trials), trials


def leaders(rows):
    return [row.number for row in sorted(rows, key=lambda row: -row.objective)[:3]]


@pytest.fixture(scope="module")
def curves():
    """Each curve's key and points, with the true score at each."""
    found = []
    for seed in range(DRAWS):
        effects, trials = made_up(seed)
        for ratio, rows in trials.items():
            winner = rows[effects.winner(ratio, leaders(rows), None)]
            for axis, points in effects.curves(ratio, winner.number):
                true = [truth(winner.as_dict() | {axis.key: point.value}, ratio) for point in points]
                found.append((axis.key, points, np.array(true)))
    return found


def test_the_intervals_hold_the_true_curves(curves):
    held = [
        point.low <= score <= point.high
        for _, points, true in curves
        for point, score in zip(points, true, strict=True)
    ]
    assert np.mean(held) > 0.85


@pytest.mark.parametrize("key", LOSSES)
def test_a_parameter_that_matters_has_its_shape_and_its_best_value_found(curves, key):
    own = [(points, true) for name, points, true in curves if name == key]
    assert np.mean([np.corrcoef([point.score for point in points], true)[0, 1] for points, true in own]) > 0.9
    assert np.mean([points[true.argmax()].ties for points, true in own]) > 0.95
    assert np.mean([points[true.argmin()].ties for points, true in own]) < 0.3


def test_a_parameter_with_no_effect_is_said_to_have_none(curves):
    idle = [all(point.ties for point in points) for key, points, _ in curves if key not in LOSSES]
    assert len(idle) == DRAWS * 3 * 5 and np.mean(idle) > 0.95


def test_a_value_that_ties_loses_no_more_than_is_stated(curves):
    kept = [
        true.max() - score <= point.most_lost + 0.005
        for _, points, true in curves
        for point, score in zip(points, true, strict=True)
        if point.ties
    ]
    assert np.mean(kept) > 0.9


def test_noise_alone_does_not_beat_the_defaults():
    winners = []
    for seed in range(DRAWS):
        effects, trials = made_up(seed, lambda settings, ratio: RATIOS[ratio][0])
        winners += [effects.winner(ratio, leaders(rows), 0) for ratio, rows in trials.items()]
    assert winners.count(0) > 0.9 * len(winners)


def test_a_clear_lead_does_beat_them():
    effects, trials = made_up(0)
    for ratio, rows in trials.items():
        worst = min(rows, key=lambda row: truth(row.as_dict(), ratio))
        assert effects.winner(ratio, leaders(rows), worst.number) in leaders(rows)


def test_choices_steps_and_a_zero_beside_a_range():
    kinds = [{"kind": "uniform", "upper": between(0.1, 1.0)}, {"kind": "beta", "alpha": between(0.2, 5.0, log=True)}]
    tree = {"zeta": {"choices": [0, TREE["zeta"]]}, "mixing": {"choices": kinds}, "size": between(10, 40, step=10)}

    def score(settings, ratio):
        return 0.8 + 0.1 * (settings.get("mixing.kind") == "beta")

    effects, trials = made_up(0, score, tree, count=24, local=False)
    unmixed = next(row.number for row in trials[0.95] if row.column("zeta") == 0)
    found = {axis.key: {point.value: point.ties for point in points} for axis, points in effects.curves(0.95, unmixed)}
    assert found["mixing.kind"] == {"beta": True, "uniform": False}
    assert list(found["zeta"].items())[:2] == [(0, False), (0.1, True)]
    assert list(found["size"]) == [10, 20, 30, 40] and all(found["mixing.upper"].values())


@pytest.mark.parametrize(("count", "score"), [(2, truth), (16, lambda settings, ratio: 2.0)], ids=["few", "equal"])
def test_too_few_or_equal_scores_give_no_curves_and_the_best_score_wins(count, score):
    _, trials = made_up(0, score, count=count)
    for rows in trials.values():
        for row in rows:
            row.objective = min(row.objective, 1)
    effects = Effects({ratio: entry(TREE, **{"data.bias_ratio": ratio}) for ratio in trials}, trials)
    assert effects.curves(0.95, 1) == [] and effects.winner(0.95, [1, 0], 0) == 1


def test_only_the_bias_ratio_varies_within_a_family():
    cells = [{"data.bias_ratio": ratio, "data.label_noise": noise} for ratio in (0.9, 0.99) for noise in (0, 0.1)]
    entries = {f"{label}{at}": entry(TREE, label, **cell) for label in "ab" for at, cell in enumerate(cells)}
    assert families(entries) == [["a0", "a2"], ["a1", "a3"], ["b0", "b2"], ["b1", "b3"]]
