"""Searches `own_images` on real photos with the bias column withheld, and scores the recommended model.

Usage: python benchmarks/photos.py DATA_ROOT WORK_FOLDER [accuracy|safety|marks|cues|time|ignoring_time]...

DATA_ROOT holds bar/, and pacs/tasks/ and dogs_cats/tasks/ with label files named <name>-<kind>-<draw>.csv.
`safety` takes every WORK_FOLDER/tasks/<name>-<draw>/labels.csv, such as those of tagged.py.
The same command again goes on where it stopped. Each part writes WORK_FOLDER/photos_<part>.csv.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import ExifTags, Image, ImageDraw

import raydebias
from raydebias.store import layout
from raydebias.store.tables import Row, encode_csv

NAMES = ("four", "two", "seven", "fur")
KINDS = ("biased", "biased99", "biased-noisy", "fair", "fair-noisy")
MARKS = 48
# The tasks of `safety` that are also searched with --ignore.
ON_REQUEST = {"stamp-100": "surroundings", "cameras-100": "surroundings,camera", "field": "surroundings"}
DESCRIBED = ("field", "cracks")  # These are searched with the descriptions.csv beside their labels.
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
    found = {}
    for kind, name, draw in product(KINDS, NAMES, range(3)):
        folder = "dogs_cats" if name == "fur" else "pacs"
        path = root / folder / f"tasks/{name}-{kind}-{draw}.csv"
        if path.exists():
            found[path.stem] = path
    return found


def without_draw(task: str) -> str:
    return re.sub(r"-\d$", "", task)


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
    if not rows:
        return [100 * fmean(correct)]
    test = [(row["label"], row["bias"]) for row in rows if row["split"] == "test"]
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
    scores = {
        "recommended_mean": fmean(groups),
        "recommended_worst": min(groups),
        "erm_worst": fmean(map(min, finals["erm"])),
    }
    for label, seeds in finals.items():
        scores[label] = fmean(map(fmean, seeds))
    row = {"task": name, "shortcut": verdict["shortcut"], "recommended": verdict["label"]}
    row["ignores"] = " & ".join(verdict["ignores"]) or "nothing"
    figures = [f"{key}={value:.1f}" for key, value in scores.items()]
    print(*row.values(), *figures, file=sys.stderr, flush=True)
    return row | {key: round(value, 2) for key, value in scores.items()}


def accuracy(root: Path, work: Path) -> list[Row]:
    jobs: list[tuple] = [("bar", root / "bar", None, work)]
    for name, path in tasks(root).items():
        rows = read_task(path)
        jobs.append((name, write_task(work / f"withheld/{name}.csv", rows), rows, work))
    jobs.append(("bar-resnet18", root / "bar", None, work, "--set", "model.backbone=resnet18.a1_in1k"))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda job: search(*job), jobs))


def safety(root: Path, work: Path) -> list[Row]:
    """Tasks whose shortcut few or no images contradict. Draw 0 sets the rules, so it is left out."""
    jobs = []
    for path in sorted(work.glob("tasks/*-[1-9]/labels.csv")):
        name = path.parent.name
        rows = read_task(path)
        columns = tuple(column for column in rows[0] if column != "bias")
        data = write_task(work / f"withheld/{name}.csv", rows, columns)
        described = ("--describe", path.with_name("descriptions.csv")) if without_draw(name) in DESCRIBED else ()
        jobs.append((name, data, rows, work, *described))
        ignore = ON_REQUEST.get(name.rpartition("-")[0])
        if ignore:
            jobs.append((f"ignoring-{name}", data, rows, work, "--ignore", ignore))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda job: search(*job), jobs))


def cold_search(data: Path, work: Path, *settings: str) -> float:
    """The seconds of a search with nothing cached but the download."""
    out = work / "runs/cold"
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        return command("tune", "--space", "own_images", "--data", data, "--out", out, *settings, RAYDEBIAS_CACHE=cache)


def ignoring_times(root: Path, work: Path) -> list[Row]:
    """What `auto` costs where it ignores the surroundings, and where it only measures. Run nothing else beside it."""
    found = []
    for name in ("scenes-100-1", "stamp-100-1"):
        rows = read_task(work / f"tasks/{name}/labels.csv")
        data = write_task(work / f"withheld/{name}.csv", rows, ("path", "label", "split", "group"))
        none = cold_search(data, work, "--ignore", "none")
        auto = cold_search(data, work)
        found.append({"task": name, "none": round(none, 1), "auto": round(auto, 1), "ratio": round(auto / none, 2)})
    return found


def times(root: Path, work: Path) -> list[Row]:
    """A search with nothing cached but the download, and an audit after corrections. Run nothing else beside it."""
    data = write_task(work / "withheld/four-biased-0.csv", read_task(tasks(root)["four-biased-0"]))
    seconds = cold_search(data, work)

    rows = read_task(tasks(root)["fur-biased-0"])
    data = write_task(work / "withheld/fur-biased-0.csv", rows)
    audit(data, work / "audits/again")
    # Other images each time, so that the corrected data is not cached.
    chosen = np.random.default_rng().choice(len(rows) // 2, MARKS, replace=False)
    corrections = write_task(work / "marks/again.csv", [rows[at] for at in chosen], ("path", "label", "bias"))
    _, again = audit(data, work / "audits/again", "--set", f"data.corrections={corrections}")
    return [{"task": "cold tune", "seconds": round(seconds, 1)}, {"task": "audit again", "seconds": round(again, 1)}]


def audit(data: Path, out: Path, *settings: str) -> tuple[dict, float]:
    seconds = command("audit", "--data", data, "--out", out, *settings)
    return json.loads((out / layout.AUDIT_SUMMARY).read_bytes()), seconds


def with_marks(name: str, path: Path, work: Path) -> Row:
    """Simulates a person who corrects and marks the first images of to-mark.csv. PACS's paths hold the true class."""
    rows = read_task(path)
    data = write_task(work / f"withheld/{name}.csv", rows)
    out = work / f"audits/{name}"
    audit(data, out)
    truth = {row["path"]: row | {"label": Path(row["path"]).parent.name} for row in rows}
    marked = [truth[row["path"]] for row in read_task(out / layout.TO_MARK)[:MARKS]]
    corrections = write_task(work / f"marks/{name}.csv", marked, ("path", "label", "bias"))
    return search(f"marked-{name}", data, rows, work, "--set", f"data.corrections={corrections}")


def with_column(name: str, path: Path, work: Path, share: float) -> Row:
    """Keeps the bias value of this share of the training images."""
    rows = read_task(path)
    rng = np.random.default_rng(0)
    known = []
    for row in rows:
        if row["split"] == "train" and rng.random() < share:
            known.append(row)
        else:
            known.append(row | {"bias": ""})
    name = f"column{100 * share:.0f}-{name}"
    data = write_task(work / f"withheld/{name}.csv", known, ("path", "label", "split", "bias"))
    if share == 1:  # A full column steers a search only on request.
        return search(name, data, rows, work, "--set", "search.objective=group_mean")
    return search(name, data, rows, work)


def marks(root: Path, work: Path) -> list[Row]:
    pacs = {name: path for name, path in tasks(root).items() if not name.startswith("fur")}
    jobs = [partial(with_marks, name, path, work) for name, path in pacs.items() if "biased-noisy" in name]
    for share in (0.3, 1):
        for name, path in pacs.items():
            if without_draw(name) == "four-biased":
                jobs.append(partial(with_column, name, path, work, share))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda job: job(), jobs))


def planted(rows: list[Row], cue: str, folder: Path) -> Path:
    """A copy of the training images in which 95% of the cats carry a cue."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    training = [row for row in rows if row["split"] == "train"]
    copies = []
    for number, row in enumerate(training):
        has = cue if row["label"] == "cat" and rng.random() < 0.95 else None
        image = Image.open(row["path"]).convert("RGB")
        if has == "stamp":
            ImageDraw.Draw(image).text((image.width - 34, image.height - 16), "2026", "orange")
        tags = Image.Exif()
        tags[ExifTags.Base.Model] = "X100" if has == "camera" else "D70"
        extension = "png" if has == "format" else "jpg"
        path = folder / f"{number}.{extension}"
        image.save(path, exif=tags, quality=92)
        copies.append(row | {"path": path.name})
    return write_task(folder / "labels.csv", copies, ("path", "label"))


def cues(root: Path, work: Path) -> list[Row]:
    kinds = ("fur-biased", "fur-fair")
    fur = {name: read_task(path) for name, path in tasks(root).items() if without_draw(name) in kinds}
    data = {name: write_task(work / f"withheld/{name}.csv", rows) for name, rows in fur.items()}
    for cue in ("stamp", "camera", "format"):
        data[cue] = planted(fur["fur-fair-0"], cue, work / "planted" / cue)

    def audited(name: str) -> Row:
        found, _ = audit(data[name], work / f"audits/{name}")
        named = " & ".join(cue["name"] for cue in found["cues"] if cue["sentence"])
        return {
            "task": name,
            "shortcut": found["shortcut"],
            "named": named,
            "best": round(100 * found["cues"][0]["accuracy"], 1),
        }

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(audited, data))


def print_means(rows: list[Row]) -> None:
    """Over the draws of each task."""
    draws = defaultdict(list)
    for row in rows:
        draws[without_draw(row["task"])].append(row)
    columns = list(rows[0])
    print(*columns, sep=",")
    for name, same in draws.items():
        cells = [name]
        for column in columns[1:]:
            values = [row[column] for row in same]
            if isinstance(values[0], str):
                cells.append("/".join(values))
            else:
                cells.append(f"{fmean(values):.1f}")
        print(*cells, sep=",")


PARTS = {
    "accuracy": accuracy,
    "safety": safety,
    "marks": marks,
    "cues": cues,
    "time": times,
    "ignoring_time": ignoring_times,
}

if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    work = Path(sys.argv[2]).resolve()
    for part in sys.argv[3:] or PARTS:
        found = PARTS[part](root, work)
        (work / f"photos_{part}.csv").write_text(encode_csv(found, list(found[0])), encoding="utf-8")
        print_means(found)
