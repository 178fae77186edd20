"""Runs a search that keeps every trial's model, then tests them all, to see how well each objective chooses.

Usage: python benchmarks/selection.py SPACE OUT [KEY=VALUE ...]

It writes OUT/selection.csv, and prints how far each objective's winner falls under the best trial.
"""

import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

import raydebias
from raydebias.api import plan_search
from raydebias.data import sources
from raydebias.data.batches import as_float
from raydebias.parallel import DistContext
from raydebias.selection.proxies.registry import load_proxy
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.store.output import existing_manifest
from raydebias.store.tables import Row, encode_csv
from raydebias.training.factory import MethodFactory

OBJECTIVES = ("blind", "accuracy", "group_mean")


@torch.no_grad()
def scored_trials(space: str, out: str, overrides: list[str]) -> list[Row]:
    plan, folder = plan_search(space, out, None, None, overrides)
    output, rows = raydebias.Output(out), []
    for study in plan.studies:
        dataset = sources.prepare(study.data)
        entry = existing_manifest(folder).studies[study.name]
        spec, dist = entry.proxy_spec, DistContext()
        proxy = load_proxy(folder / layout.PROXIES / entry.proxy, spec.kind, dist.device)
        validation = Validation(
            MethodFactory(dataset, entry.model, dist, pooled=True), proxy, spec, seed=plan.search.seed
        )
        test, scored = dataset.unseal_test(), validation.scored.take(torch.arange(len(validation.scored)))
        val_images, test_images = (as_float(images, torch.float32) for images in (scored, test.inputs))
        for trial in output.trials:
            if trial["state"] == "complete" and trial.items() >= ({"label": study.label} | study.cell).items():
                model = raydebias.load_model(
                    Path(out, layout.KEPT_TRIALS, layout.trial_run(study.name, trial["number"]))
                )
                logits = model(val_images)
                row = {"cell": " ".join(map(str, study.cell.values())), "label": study.label, "number": trial["number"]}
                scores = {name: validation.score(logits, name) for name in OBJECTIVES[1:]}
                scores["blind"] = trial["objective"]
                scores["test_accuracy"] = (model(test_images).argmax(dim=1) == test.labels).double().mean().item()
                rows.append(row | {name: round(score, 5) for name, score in scores.items()})
    return rows


def print_shortfalls(rows: list[Row]) -> None:
    """Points under the best trial: in each study, and over all of a cell's methods."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["cell"], row["label"]].append(row)
        groups[row["cell"], "all"].append(row)
    print("cell", "label", "best", *OBJECTIVES, sep=",")
    for key, trials in sorted(groups.items()):
        best = max(row["test_accuracy"] for row in trials)
        winners = [max(trials, key=lambda row: row[name])["test_accuracy"] for name in OBJECTIVES]
        print(*key, f"{100 * best:.1f}", *(f"{100 * (best - winner):.1f}" for winner in winners), sep=",")


if __name__ == "__main__":
    space, out, *overrides = sys.argv[1:]
    with (
        mock.patch("raydebias.search.study.KEPT_MODELS", sys.maxsize),
        mock.patch("raydebias.search.coordinator.KEPT_MODELS", sys.maxsize),
    ):
        raydebias.tune(space, out=out, overrides=overrides)
    found = scored_trials(space, out, overrides)
    Path(out, "selection.csv").write_text(encode_csv(found, list(found[0])))
    print_shortfalls(found)
