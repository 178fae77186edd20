"""Trials for each CPU second on one thread: in batches, against one at a time.

Run it alone: python benchmarks/batched.py DATA_ROOT LABEL_FILE

DATA_ROOT holds MNIST/. LABEL_FILE lists about 1,000 photos. Both sides run the same random trials to their end.
A worker's time covers all that a job does, from loading to saving the best models.
The search's adds the driver's share: Optuna, the journal, the tables and TensorBoard. Neither has Ray's.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import usual
from training import usual_epoch

from raydebias import api
from raydebias.config.document import Document, shipped_spaces
from raydebias.config.sections import DataSpec
from raydebias.parallel import DistContext
from raydebias.search import driver
from raydebias.trials.job import Job, Report
from raydebias.trials.run import run_job

RATES = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "weight_decay": {"low": 1e-2, "high": 1, "log": True}}
META_MIXUP = {
    "gamma": {"low": 0.5, "high": 0.99},
    "zeta": {"low": 0.1, "high": 10, "log": True},
    "mixing": {"kind": "uniform", "upper": {"low": 0.1, "high": 1}},
}
MNIST_EPOCHS = 2


class Seconds(NamedTuple):
    """For each trial."""

    worker: float
    search: float


def seconds(space: dict[str, Any], trials: int, batch: int) -> Seconds:
    spent = 0.0
    began = []

    def timed(job: Job) -> Iterator[Report]:
        nonlocal spent
        if job.kind == "proxy":
            reports = list(run_job(job, DistContext()))
            began.append(time.process_time())
            yield from reports
            return
        start = time.process_time()
        for report in run_job(job, DistContext()):
            spent += time.process_time() - start
            yield report
            start = time.process_time()

    search = {"trials": trials, "batch": batch, "sampler": "random", "grace": 1, "final_seeds": 0}
    with tempfile.TemporaryDirectory() as scratch:
        plan, out = api.plan_search(space | {"search": search}, scratch, None, None, None)
        driver.execute(plan, out, "tune", None, reports_of=timed)
        return Seconds(spent / trials, (time.process_time() - began[0]) / trials)


def cases(root: str, photos: str) -> Iterator[tuple[str, dict[str, Any], int, int]]:
    """Each with its space, its batch, and how many trials to time alone."""
    shipped = Document.read(shipped_spaces()["own_images"]).tree
    frozen = shipped | {"data": shipped["data"] | {"source": photos}, "model": shipped["model"] | {"ignore": "none"}}
    for name in ("erm", "logit_adjust", "meta_mixup", "selecmix"):
        yield f"frozen features,{name}", frozen | {"methods": {name: shipped["methods"][name]}}, 32, 16
    mnist = {
        "data": {"source": "colored-mnist", "root": root},
        "proxy": {"scored_on": "val", "epochs": 1, "screen_labels": False},
    }
    yield "MLP,erm", mnist | {"train": RATES | {"epochs": MNIST_EPOCHS}, "methods": {"erm": {}}}, 16, 4
    yield "MLP,meta_mixup", mnist | {"train": RATES | {"epochs": 1}, "methods": {"meta_mixup": META_MIXUP}}, 16, 3


def loaders_epoch(root: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        epoch = usual_epoch(usual.datasets(DataSpec(source="colored-mnist", root=root))[0], Path(scratch))
        start = time.process_time()
        epoch()
        return time.process_time() - start


def main(root: str, photos: str) -> None:
    torch.set_num_threads(1)
    print("network,method,batch,alone_ms,together_ms,workers_ratio,searchs_ratio")
    for name, space, batch, alone_count in cases(root, photos):
        seconds(space, 1, 1)  # So that neither side pays for imports or a cold cache.
        alone = seconds(space, alone_count, 1)
        together = seconds(space, batch, batch)
        ratios = f"{alone.worker / together.worker:.1f},{alone.search / together.search:.1f}"
        print(f"{name},{batch},{1e3 * alone.worker:.0f},{1e3 * together.worker:.0f},{ratios}", flush=True)
        if name == "MLP,erm":
            usual = loaders_epoch(root)
            epoch = together.worker / MNIST_EPOCHS
            times = f"{1e3 * usual:.0f},{1e3 * epoch:.0f}"
            print(f"MLP,a DataLoader's epoch against erm's,{batch},{times},{usual / epoch:.1f},", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
