"""Runs a search that keeps every trial's model, and only then tests them all, to see how well each objective chooses.

python benchmarks/selection.py SPACE OUT [KEY=VALUE ...] writes OUT/selection.csv and prints each winner's shortfall.
"""

import sys
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from unittest import mock

import torch
import usual

import raydebias
from raydebias.api import plan_search
from raydebias.examine.proxies.registry import load_proxy
from raydebias.images.batches import as_float
from raydebias.parallel import DistContext
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.store.output import existing_manifest
from raydebias.store.tables import Row, encode_csv
from raydebias.training.factory import MethodFactory

OBJECTIVES = ("blind", "accuracy", "group_mean")


@torch.no_grad()
def scored_trials(space: str, out: str, overrides: list[str]) -> list[Row]:
    plan, folder = plan_search(space, out, None, None, overrides)
    output = raydebias.Output(out)
    rows = []
    for study in plan.studies:
        dataset, tested = usual.datasets(study.data)
        entry = existing_manifest(folder).studies[study.name]
        spec = entry.proxy_spec
        dist = DistContext()
        proxy = load_proxy(folder / layout.PROXIES / entry.proxy, spec.kind, dist.device)
        validation = Validation(
            MethodFactory(dataset, entry.model, dist, pooled=True), proxy, spec, seed=plan.search.seed
        )
        test = tested.whole
        val_images = as_float(validation.scored.take(torch.arange(len(validation.scored))), torch.float32)
        test_images = as_float(test.inputs, torch.float32)
        wanted = {"state": "complete", "label": study.label} | study.cell
        for trial in output.trials:
            if any(trial.get(key) != value for key, value in wanted.items()):
                continue
            model = raydebias.load_model(Path(out, layout.KEPT_TRIALS, layout.trial_run(study.name, trial["number"])))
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
        winners = [max(trials, key=itemgetter(name)) for name in OBJECTIVES]
        shortfalls = [f"{100 * (best - winner['test_accuracy']):.1f}" for winner in winners]
        print(*key, f"{100 * best:.1f}", *shortfalls, sep=",")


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
