"""Runs `raydebias tune --space own_images` on real photos with the bias column withheld, and scores its pick.

Usage: python benchmarks/photos.py DATA_ROOT WORK_FOLDER [accuracy|time|marks|cues]...

DATA_ROOT holds bar/, and pacs/tasks/ and dogs_cats/tasks/ with label files named <name>-<kind>-<draw>.csv.
The same command again goes on where it stopped. Each part writes WORK_FOLDER/photos_<part>.csv.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np

import raydebias
from raydebias.store import layout
from raydebias.store.tables import Row, encode_csv

NAMES = ("four", "two", "seven", "fur")
KINDS = ("biased", "biased99", "biased-noisy", "fair", "fair-noisy")
# One trial at a time makes a search repeat exactly. Two searches then run side by side.
REPEATABLE = ("--set", "search.concurrency=1")


def command(*words: object, **environment: str) -> float:
    """Run raydebias, and return the seconds that it took."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "raydebias", *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def tasks(root: Path) -> dict[str, Path]:
    paths = (
        root / ("dogs_cats" if name == "fur" else "pacs") / f"tasks/{name}-{kind}-{draw}.csv"
        for kind in KINDS
        for name in NAMES
        for draw in range(3)
    )
    return {path.stem: path for path in paths if path.exists()}


def read_task(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return [row | {"path": str((path.parent / row["path"]).resolve())} for row in csv.DictReader(file)]


def write_task(path: Path, rows: list[Row], columns: tuple[str, ...] = ("path", "label", "split")) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(encode_csv(rows, columns), encoding="utf-8")
    return path


def group_accuracies(model: Path, rows: list[Row] | None) -> list[float]:
    """From the model's stored test predictions and the withheld column. Data without one is one group."""
    tested = np.load(model / layout.TESTED)
    correct = tested["predictions"] == tested["labels"]
    test = [(row["label"], row["bias"]) for row in rows if row["split"] == "test"] if rows else [()] * len(correct)
    groups = defaultdict(list)
    for group, right in zip(test, correct, strict=True):
        groups[group].append(right)
    return [100 * fmean(hits) for hits in groups.values()]


def search(name: str, data: Path, rows: list[Row] | None, work: Path, *settings: str) -> Row:
    out = work / "runs" / name
    if not (out / layout.REPORT).exists():
        command("tune", "--space", "own_images", "--data", data, "--out", out, *REPEATABLE, *settings)
    (verdict,) = json.loads((out / layout.VERDICT).read_bytes())
    groups = group_accuracies(out / verdict["model"], rows)
    finals = defaultdict(list)
    for run in raydebias.Output(out).results:
        finals[run["label"]].append(group_accuracies(out / run["model"], rows))
    scores = {"pick_mean": fmean(groups), "pick_worst": min(groups), "erm_worst": fmean(map(min, finals["erm"]))}
    scores |= {label: fmean(map(fmean, seeds)) for label, seeds in finals.items()}
    row = {"task": name, "shortcut": verdict["shortcut"], "pick": verdict["label"]}
    print(*row.values(), *(f"{key}={value:.1f}" for key, value in scores.items()), file=sys.stderr, flush=True)
    return row | {key: round(value, 2) for key, value in scores.items()}


def accuracy(root: Path, work: Path) -> list[Row]:
    jobs: list[tuple] = [("bar", root / "bar", None, work)]
    for name, path in tasks(root).items():
        rows = read_task(path)
        jobs.append((name, write_task(work / f"withheld/{name}.csv", rows), rows, work))
    jobs.append(("bar-resnet18", root / "bar", None, work, "--set", "model.backbone=resnet18.a1_in1k"))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda job: search(*job), jobs))


def cold_time(root: Path, work: Path) -> list[Row]:
    """With nothing cached but the backbone's download. Run it on a machine that does nothing else."""
    data = write_task(work / "withheld/four-biased-0.csv", read_task(tasks(root)["four-biased-0"]))
    with tempfile.TemporaryDirectory() as cache:
        shutil.rmtree(out := work / "runs/cold", ignore_errors=True)
        seconds = command("tune", "--space", "own_images", "--data", data, "--out", out, RAYDEBIAS_CACHE=cache)
    return [{"task": "four-biased-0", "seconds": round(seconds, 1)}]


def print_means(rows: list[Row]) -> None:
    """Over the draws of each task."""
    draws = defaultdict(list)
    for row in rows:
        draws[row["task"][:-2] if row["task"][-2] == "-" else row["task"]].append(row)
    print(*rows[0], sep=",")
    for name, same in draws.items():
        columns = ([row[key] for row in same] for key in list(rows[0])[1:])
        print(
            name, *("/".join(each) if isinstance(each[0], str) else f"{fmean(each):.1f}" for each in columns), sep=","
        )


PARTS = {"accuracy": accuracy, "time": cold_time}

if __name__ == "__main__":
    root, work = (Path(path).resolve() for path in sys.argv[1:3])
    for part in sys.argv[3:] or PARTS:
        found = PARTS[part](root, work)
        (work / f"photos_{part}.csv").write_text(encode_csv(found, list(found[0])), encoding="utf-8")
        print_means(found)
