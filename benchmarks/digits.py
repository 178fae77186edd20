"""The main search on coloured digits, and Colored MNIST beside the papers. Both run as whole commands."""

import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path

from records import ROOT, Measured, markdown, once, percent, seconds, select

import raydebias
from raydebias.store import layout
from raydebias.store.tables import Row
from raydebias.wording.effects import parameter_name

RATIO = "data.bias_ratio"
SEEDS = (11, 12, 13)  # The space was set on seeds 0 and 1.
PUBLISHED = {
    "Published: ERM": (77.6, 62.3, 50.3, 35.3),
    "Published: SelecMix": (91.6, 87.0, 83.6, 70.5),
    "Published: meta-learning with mixup": (89.3, 83.4, 81.6, 72.2),
    "Published: DeNetDM": (93.5, 89.3, 85.2, 74.7),
}


def search(space: str, out: Path, setting: str) -> list[Row]:
    """A row for each final run. A search that was interrupted resumes, and its time is then too short."""
    command = ["-m", "raydebias", "tune", "--space", space, "--set", setting, "--out", out]
    taken = seconds(*command, cache=out.with_name(f"{out.name}-cache"))
    recommended = {verdict["model"] for verdict in json.loads((out / layout.VERDICT).read_bytes())}
    return [
        {
            "ratio": run[RATIO],
            "label": run["label"],
            "seed": run["seed"],
            "recommended": run["model"] in recommended,
            "accuracy": round(run["test_accuracy"], 4),
            "search_seconds": taken,
        }
        for run in raydebias.Output(out).results
    ]


def accuracies(rows: list[Row], published: dict[str, tuple[float, ...]]) -> str:
    ratios = sorted({row["ratio"] for row in rows})
    lines = {label: select(rows, label=label) for label in dict.fromkeys(row["label"] for row in rows)}
    lines["The recommended model"] = select(rows, recommended=True)
    measured = [[name, *(percent(select(runs, ratio=at), "accuracy") for at in ratios)] for name, runs in lines.items()]
    return markdown(["Bias ratio", *ratios], [*measured, *([name, *each] for name, each in published.items())])


def ties(searches: list[Path]) -> str:
    """For each of the methods' own parameters, the values that tie with the best on every one of its curves."""
    tying = defaultdict(lambda: defaultdict(list))
    for out in searches:
        with (out / "effects.csv").open(encoding="utf-8") as file:
            for point in csv.DictReader(file):
                if not point["parameter"].startswith("train."):
                    tying[point["parameter"], point["label"]][float(point["value"])].append(point["ties"] == "yes")
    labels = list(dict.fromkeys(label for _, label in tying))
    lines = []
    for key in dict.fromkeys(key for key, _ in tying):
        searched = next(values for (other, _), values in tying.items() if other == key)
        cells = [describe_ties(tying[key, label]) if (key, label) in tying else "" for label in labels]
        lines.append([parameter_name(key), f"{min(searched):g} to {max(searched):g}", *cells])
    return markdown(["Parameter", "Searched", *labels], lines)


def describe_ties(curves: dict[float, list[bool]]) -> str:
    always = [value for value, tied in curves.items() if all(tied)]
    if len(always) == len(curves):
        return "All"
    return f"{min(always):.2g} to {max(always):.2g}" if always else "None"


def main_search(data: Path, work: Path) -> Measured:
    searches = {seed: work / f"digits-{seed}" for seed in SEEDS}
    rows = []
    for seed, out in searches.items():
        rows += [{"data.seed": seed} | row for row in once(out, search, "meta_mixup", out, f"data.seed={seed}")]
    shutil.copy(searches[SEEDS[0]] / "effects.png", ROOT / "docs/effects.png")
    times = [row["search_seconds"] for row in rows]
    taken = f"A search took {min(times):.0f} to {max(times):.0f} seconds."
    return rows, {"main_search": f"{accuracies(rows, {})}\n\n{taken}", "ties": ties(list(searches.values()))}


def colored_mnist(data: Path, work: Path) -> Measured:
    out = work / "colored_mnist"
    rows = once(out, search, "colored_mnist", out, f"data.root={data}")
    chosen = ", ".join(f"{row['label']} at {row['ratio']}" for row in select(rows, recommended=True))
    taken = f"The search took {rows[0]['search_seconds'] / 60:.0f} minutes, and recommended {chosen}."
    return rows, {"colored_mnist": f"{accuracies(rows, PUBLISHED)}\n\n{taken}"}
