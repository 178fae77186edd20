"""The main search on several draws of the digits: what it recommends, and whether the values that it says tie do.

python benchmarks/effects.py WORK SEED... It resumes, and prints a row for each draw and bias ratio.
"""

import copy
import csv
import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import raydebias
from raydebias.config.document import assign

RATIO = "data.bias_ratio"
FRESH_SEEDS = (101, 102, 103)


def rerun(
    search: raydebias.Output, name: str, ratio: float, methods: dict[str, Any], **settings: int
) -> raydebias.Output:
    """Fixed settings on the search's data, scored as its trials were."""
    space = search.study["space"]
    sections = {"data": space["data"] | {"bias_ratio": ratio}, "proxy": space["proxy"]}
    return raydebias.tune(sections | {"methods": methods, "search": settings}, out=f"{search.path}-{ratio}-{name}")


def ties(search: raydebias.Output, ratio: float) -> list[float]:
    """For one tying value of each method's own parameters: how far it falls under the best, in intervals."""
    curves = defaultdict(list)
    with Path(search.path, "effects.csv").open() as file:
        for row in csv.DictReader(file):
            if float(row[RATIO]) == ratio and not row["parameter"].startswith("train."):
                curves[row["label"], row["parameter"]].append(row)
    methods = {}
    widths = []
    for (label, key), rows in curves.items():
        best = max(rows, key=lambda row: float(row["score"]))
        others = [row for row in rows if row["ties"] == "yes" and row is not best]
        if not others:
            continue
        tying = random.Random(f"{ratio}{label}{key}").choice(others)
        study = search.study["studies"][f"{label} {RATIO}={ratio}"]
        for name, row in (("best", best), ("tying", tying)):
            changed = {"config": {"method": study["method"]} | copy.deepcopy(study["winner"]["config"])}
            assign(changed, f"config.{key}", float(row["value"]))
            methods[f"{name}_{len(widths)}"] = changed["config"]
        widths.append(float(tying["high"]) - float(tying["low"]))
    scores = defaultdict(list)
    for seed in FRESH_SEEDS:
        for trial in rerun(search, f"ties-{seed}", ratio, methods, seed=seed, final_seeds=0).trials:
            scores[trial["label"]].append(trial["objective"])
    return [(fmean(scores[f"best_{at}"]) - fmean(scores[f"tying_{at}"])) / width for at, width in enumerate(widths)]


def measure(work: Path, seed: int) -> list[dict[str, Any]]:
    search = raydebias.tune("meta_mixup", out=work / f"seed-{seed}", overrides={"data.seed": seed})
    space = search.study["space"]
    fixed = {
        key: value for key, value in space["methods"]["meta_mixup"]["train"].items() if not isinstance(value, dict)
    }
    rows = []
    verdicts = json.loads(Path(search.path, "verdict.json").read_bytes())
    for ratio, verdict in zip(space["matrix"][RATIO], verdicts, strict=True):
        runs = defaultdict(list)
        for run in search.results:
            if run[RATIO] == ratio:
                runs[run["label"]].append(run["test_accuracy"])
        defaults = rerun(search, "defaults", ratio, {"meta_mixup": {"train": fixed}, "erm": {"train": {"epochs": 1}}})
        runs["defaults"] = [run["test_accuracy"] for run in defaults.results if run["label"] == "meta_mixup"]
        runs["recommended"] = [run["test_accuracy"] for run in search.results if run["model"] == verdict["model"]]
        falls = ties(search, ratio)
        held = {"within_half": sum(fall <= 0.5 for fall in falls), "within_whole": sum(fall <= 1 for fall in falls)}
        means = {label: round(100 * fmean(scores), 1) for label, scores in runs.items()}
        about = {"data.seed": seed, RATIO: ratio, "label": verdict["label"]}
        rows.append(about | means | {"ties_retrained": len(falls)} | held)
    return rows


if __name__ == "__main__":
    measured = [row for seed in sys.argv[2:] for row in measure(Path(sys.argv[1]), int(seed))]
    writer = csv.DictWriter(sys.stdout, list(measured[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(measured)
