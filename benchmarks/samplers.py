"""TPE, Optuna's GP sampler and random search, given equal CPU time on one thread.

    python benchmarks/samplers.py WORK [SECONDS]

Each searches meta_mixup's shipped ranges on the coloured digits at 0.99, in batches of 8, with five seeds. A search
ends with the batch that comes nearest to its time, which includes the sampler's own. The model of its best trial is
then tested. Several of these commands can share WORK. They resume, and write WORK/samplers.csv.
"""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import usual

import raydebias
from raydebias import api
from raydebias.config.document import Document, shipped_spaces
from raydebias.parallel import DistContext
from raydebias.search import driver
from raydebias.store.tables import Row, encode_csv
from raydebias.trials.job import Job, Report
from raydebias.trials.run import run_job

SAMPLERS = ("tpe", "gp", "random")
SEEDS = range(5)


class OutOfTimeError(Exception):
    pass


def measure(sampler: str, seed: int, seconds: float, out: Path) -> Row:
    shipped = Document.read(shipped_spaces()["meta_mixup"]).tree
    space = {
        "data": {"bias_ratio": 0.99},
        "proxy": {"scored_on": "val"},
        "train": shipped["train"],
        "methods": {"meta_mixup": shipped["methods"]["meta_mixup"]},
        "search": {"trials": 1000, "batch": 8, "sampler": sampler, "seed": seed},
    }
    ends: list[float] = []  # Of the proxy, and of each batch.

    def in_time(job: Job) -> Iterator[Report]:
        if len(ends) > 1 and (ends[-1] - ends[0]) * (1 + 0.5 / (len(ends) - 1)) > seconds:
            raise OutOfTimeError
        reports = list(run_job(job, DistContext()))
        ends.append(time.process_time())
        yield from reports

    plan, folder = api.plan_search(space, out, None, None, None)
    with contextlib.suppress(OutOfTimeError):
        driver.execute(plan, folder, "tune", None, reports_of=in_time)
    complete = [row for row in raydebias.Output(out).trials if row["state"] == "complete"]
    best = max(complete, key=lambda row: row["objective"])
    model = raydebias.load_model(out / f"best-trials/meta_mixup/trial-{best['number']}")
    test = usual.datasets(plan.studies[0].data)[1].whole
    accuracy = (model(test.inputs / 255).argmax(dim=1) == test.labels).double().mean().item()
    return {
        "sampler": sampler,
        "seed": seed,
        "trials": len(complete),
        "cpu_seconds": round(ends[-1] - ends[0], 1),
        "objective": round(100 * best["objective"], 2),
        "test_accuracy": round(100 * accuracy, 2),
    }


def main(work: Path, seconds: float) -> None:
    torch.set_num_threads(1)
    for seed, sampler in itertools.product(SEEDS, SAMPLERS):
        folder = work / f"{sampler}-{seed}"
        with contextlib.suppress(FileExistsError):  # Another command has taken it. Delete an unfinished one to redo it.
            folder.mkdir(parents=True)
            (folder / "row.json").write_text(json.dumps(measure(sampler, seed, seconds, folder / "out")))
    rows = [json.loads(path.read_bytes()) for path in sorted(work.glob("*/row.json"))]
    (work / "samplers.csv").write_text(encode_csv(rows, list(rows[0])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else 160)
