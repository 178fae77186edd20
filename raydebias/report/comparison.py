"""The recommended model beside ERM's, on the test images."""

from typing import Any

from raydebias.report.gain import read_tested
from raydebias.report.scorecard import describe_scores
from raydebias.report.summary import Summary
from raydebias.report.verdict import best_model, races
from raydebias.store import layout


def compared(summary: Summary) -> dict[str, dict[str, str]]:
    """For each cell, the recommended model's folder and then ERM's, by label. Only runs with test predictions count."""
    found = {}
    for cell, race in races(summary).items():
        models = {entry.label: best_model(entry) for entry in (race.chosen, race.erm) if entry}
        tested = {label: model for label, model in models.items() if (summary.out / model).exists(layout.TESTED)}
        if race.chosen.label in tested:
            found[cell] = tested
    return found


def comparisons(summary: Summary) -> dict[str, dict[str, Any]]:
    """For each cell, the models' scorecards, and the pictures that the search stored of them."""
    stored = summary.out.read_json(layout.EXAMPLES) or {}
    found = {}
    for cell, models in compared(summary).items():
        entry = next(entry for entry in summary.entries if entry.cell == cell)
        info = summary.dataset(entry)
        tested = {label: read_tested(summary.out, model) for label, model in models.items()}
        cards = {
            label: describe_scores(run["labels"], run["predictions"], run["bias"], info.classes, info.bias_values)
            for label, run in tested.items()
        }
        found[cell] = {
            "cards": cards,
            "conflicts": int(next(iter(tested.values()))["hard"].sum()),
            "examples": stored[cell] if stored.get(cell, {}).get("models") == models else None,
        }
    return found
