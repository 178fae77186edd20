"""Kills a search at seeded moments, from its first look at the files to its report, and resumes it.

    python benchmarks/kills.py DATA WORK [KILLS]

Each search starts with an empty cache, in a process of its own without Ray, and gets SIGKILL once. A second process
finishes it. Its trials, results and model files must then equal those of an unbroken search. Several of these commands
can share WORK. They resume, and write WORK/kills.csv.
"""

import contextlib
import functools
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import timm  # noqa: F401  This and the report are imported once, for all the forks.
import torch

import raydebias
import raydebias.report.page
from raydebias.parallel import DistContext
from raydebias.search import driver
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.tables import Row, encode_csv
from raydebias.trials.run import run_job

SETTINGS = {
    "model.backbone": "resnet18.a1_in1k",
    "model.input_size": 64,
    "model.names": "none",
    "data.max_image_size": 64,
    "model.ignore": "none",
    "methods": ["erm", "heads", "meta_mixup"],
    "train.min_steps": 20,
    "search.final_seeds": 1,
    "search.batch": 2,
}
# What first appears in each stage, latest first.
STAGES = {
    "trials or final runs": f"out/{layout.TENSORBOARD}/*/trial-*",
    "proxy": f"out/{layout.STUDY}",
}


def search(data: Path, folder: Path) -> None:
    os.environ["RAYDEBIAS_CACHE"] = str(folder / "cache")
    torch.set_num_threads(1)
    driver.execute = functools.partial(driver.execute, reports_of=lambda job: run_job(job, DistContext()))
    raydebias.tune("own_images", data=data, out=folder / "out", trials=4, overrides=SETTINGS)


def run(data: Path, folder: Path, seconds: float | None = None) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=search, args=(data, folder))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def outcome(folder: Path) -> dict[str, Any]:
    out = folder / "out"
    output = raydebias.Output(out)
    files = sorted(out.glob("models/**/*.safetensors"))
    return {
        "trials": [row | {"seconds": None} for row in output.trials],
        "results": output.results,
        "models": {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files},
        "recommended": [verdict["model"] for verdict in json.loads((out / "verdict.json").read_bytes())],
    }


def stage_of(folder: Path) -> str:
    status = Folder.at(folder / "out").read_json(layout.STATUS) or {}
    if status.get("state") == "finished":
        return "report"
    begun = (name for name, pattern in STAGES.items() if any(folder.glob(pattern)))
    return next(begun, "reading or encoding")


def killed(data: Path, folder: Path, seed: int, seconds: float, unbroken: dict[str, Any]) -> Row:
    moment = random.Random(seed).random() * seconds
    while run(data, folder, moment) == 0:  # It ended first.
        shutil.rmtree(folder)
        moment *= 0.97
    stage = stage_of(folder)
    differs = "the resumed search failed"
    if run(data, folder) == 0:
        differs = " ".join(name for name, value in outcome(folder).items() if value != unbroken[name])
    if not differs:
        shutil.rmtree(folder)
    return {"seed": seed, "seconds": round(moment, 2), "stage": stage, "differs": differs}


def main(data: Path, work: Path, kills: int) -> None:
    reference = work / f"unbroken-{os.getpid()}"
    started = time.monotonic()
    if run(data, reference):
        raise SystemExit("The unbroken search failed.")
    seconds = time.monotonic() - started
    unbroken = outcome(reference)
    for seed in range(kills):
        folder = work / f"kill-{seed}"
        with contextlib.suppress(FileExistsError):  # Another command has taken it. Delete an unfinished one to redo it.
            folder.mkdir()
            (folder / "row.json").write_text(json.dumps(killed(data, folder / "run", seed, seconds, unbroken)))
    rows = sorted((json.loads(path.read_bytes()) for path in work.glob("*/row.json")), key=lambda row: row["seed"])
    (work / "kills.csv").write_text(encode_csv(rows, list(rows[0])))
    print(f"{sum(not row['differs'] for row in rows)} of {len(rows)} resumed to the same models.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 200)
