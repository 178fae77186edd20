"""Each searched parameter's curve, as the rows of effects.csv and as one short table."""

import itertools

from raydebias.report.summary import Summary
from raydebias.selection.effects import Curve, Effects, families
from raydebias.store import tables
from raydebias.wording.effects import EffectsTable, explain, parameter_name, short_value

Curves = dict[str, list[Curve]]  # By each study's name.
TOO_NOISY = 0.05  # Where a value that ties may lose more, it is not said to make no difference.


def find_curves(summary: Summary) -> Curves:
    entries = {entry.name: entry.study for entry in summary.entries}
    trials = {entry.name: entry.trials for entry in summary.entries}
    curves = {}
    for family in families(entries):
        effects = Effects({name: entries[name] for name in family}, trials)
        for name in family:
            winner = entries[name].winner
            if winner and winner.number is not None:
                curves[name] = effects.curves(name, winner.number)
    return {name: found for name, found in curves.items() if found}


def effects_csv(summary: Summary, curves: Curves) -> str:
    rows = []
    for entry in summary.entries:
        for axis, points in curves.get(entry.name, []):
            for point in points:
                about = {"label": entry.label, **entry.study.cell, "parameter": axis.key}
                rows.append(about | point._asdict() | {"ties": "yes" if point.ties else "no"})
    keys = summary.manifest.space["matrix"]
    return tables.encode_csv(rows, ["label", *keys, "parameter", "value", "score", "low", "high", "ties"])


def effects_table(summary: Summary, curves: Curves) -> EffectsTable | None:
    """Of the methods' own parameters. Those under `train` are shown only where nothing else was searched."""
    texts: dict[tuple[str, str], dict[str, str]] = {}
    for entry in summary.entries:
        for curve in curves.get(entry.name, []):
            texts.setdefault((entry.label, curve.axis.key), {})[entry.cell] = _ties(curve)
    shown = [(label, key) for label, key in texts if not key.startswith("train.")] or list(texts)
    if not shown:
        return None
    rows = [["method", "parameter", *(cell.removeprefix("data.") or "best values" for cell in summary.cells)]]
    for label, key in shown:
        rows.append([label, parameter_name(key), *(texts[label, key].get(cell, "–") for cell in summary.cells)])
    methods = {entry.label: entry.study.method for entry in summary.entries}
    meanings = (explain(methods[label], key) for label, key in shown)
    return EffectsTable(rows, list(dict.fromkeys(filter(None, meanings))))


def _ties(curve: Curve) -> str:
    """The values that tie with the best, and the most that one of them may lose."""
    axis, points = curve
    lost = max(point.most_lost for point in points if point.ties)
    most_lost = f"({100 * lost:.1f})"
    if all(point.ties for point in points):
        return f"{'too noisy to tell' if lost > TOO_NOISY else 'no clear difference'} {most_lost}"
    words = []
    for (ties, in_range), run in itertools.groupby(points, lambda point: (point.ties, axis.in_range(point.value))):
        values = [short_value(point.value) for point in run]
        if ties and in_range and len(values) > 1:
            words.append(f"{values[0]} to {values[-1]}")
        elif ties:
            words += values
    return f"{', '.join(words)} {most_lost}"
