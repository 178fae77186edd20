"""What a few labels from a new site gain, whether the verdict's interval holds, and what stated shares gain.

Usage: python benchmarks/sites.py WORK_FOLDER TASK...

A TASK is a folder named <name>-<draw> with a labels.csv whose test split is the new site.
The labels are simulated: they are the true ones of images drawn at random.
The same command goes on where it stopped, and two may run at once.
"""

import contextlib
import csv
import functools
import json
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from photos import DESCRIBED, read_task, without_draw, write_task
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import raydebias
from raydebias.maths.calibration import offsets_for_shares
from raydebias.parallel import DistContext
from raydebias.search import driver
from raydebias.store import layout
from raydebias.store.tables import Row
from raydebias.trials import run

LABELS = 24
SAMPLES = 3
SKEWED = 0.7  # One class's share of the new site, where the shares are not the same.


def search(task: Path, out: Path, settings: list[str]) -> tuple[dict, run.Job, torch.Tensor]:
    """The verdict, and its model's job and test logits. Jobs run in this process, which can then see those."""
    finals = {}
    finish = run._finish

    def keep(job, trial, inputs, validation, trained):
        finish(job, trial, inputs, validation, trained)
        if job.test:
            folder = job.model_folder(trial)
            temperature = folder.read_json(layout.MODEL_CARD)["temperature"]
            finals[str(folder)] = job, trained.predict(job.test.inputs).detach() / temperature

    in_process = functools.partial(driver.execute, reports_of=lambda job: run.run_job(job, DistContext()))
    describe = task / "descriptions.csv" if without_draw(task.name) in DESCRIBED else None
    shutil.rmtree(out, ignore_errors=True)
    with mock.patch.object(run, "_finish", keep), mock.patch.object(driver, "execute", in_process):
        raydebias.tune("own_images", data=task / "labels.csv", out=out, overrides=settings, describe=describe)
    (verdict,) = json.loads((out / layout.VERDICT).read_bytes())
    shutil.rmtree(out)
    return verdict, *finals[str(out / verdict["model"])]


def balanced(labels: torch.Tensor, logits: torch.Tensor) -> float:
    return balanced_accuracy_score(labels, logits.argmax(dim=1))


def without_labels(task: Path, out: Path) -> Row:
    _, job, logits = search(task, out, [])
    labels = job.test.labels
    shares = job.dataset.labels.bincount() / len(job.dataset.labels)
    found = {
        "accuracy": balanced(labels, logits),
        "same": balanced(labels, logits + offsets_for_shares(logits, shares)),
    }
    # Each class in turn is made the common one, and the shares are still said to be the same.
    costs = []
    for label in labels.unique():
        others = (labels != label).nonzero()[:, 0]
        others = others[torch.randperm(len(others), generator=torch.Generator().manual_seed(0))]
        own = (labels == label).nonzero()[:, 0]
        rows = torch.cat([own, others[: round(len(own) * (1 - SKEWED) / SKEWED)]])
        moved = logits[rows] + offsets_for_shares(logits[rows], shares)
        before, after = ((each.argmax(dim=1) == labels[rows]).double().mean() for each in (logits[rows], moved))
        costs.append(float(after - before))
    return found | {"skewed_change": sum(costs) / len(costs)}


def with_labels(task: Path, out: Path, seed: int) -> Row:
    at_site = [row for row in read_task(task / "labels.csv") if row["split"] == "test"]
    labelled = write_task(
        out.with_suffix(".csv"),
        random.Random(f"{task.name}-{seed}").sample(at_site, LABELS),
        ("path", "label", "group"),
    )
    verdict, job, logits = search(task, out, [f"data.target_images={labelled}", "methods=[heads]"])
    plain = LogisticRegression(class_weight="balanced", max_iter=1000).fit(job.dataset.inputs, job.dataset.labels)
    return verdict["at_target"] | {
        "accuracy": balanced(job.test.labels, logits),
        "logistic": balanced_accuracy_score(job.test.labels, plain.predict(job.test.inputs)),
    }


def main(work: Path, tasks: list[Path]) -> None:
    torch.set_num_threads(1)
    work.mkdir(parents=True, exist_ok=True)
    for sample in range(SAMPLES + 1):
        for task in tasks:
            out = work / f"{task.name}-{sample}"
            with contextlib.suppress(FileExistsError), out.with_suffix(".json").open("x") as file:
                found = with_labels(task, out, sample) if sample else without_labels(task, out)
                figures = {key: round(float(value), 4) for key, value in found.items()}
                json.dump({"task": task.name, "labels": LABELS * bool(sample), "sample": sample} | figures, file)
    rows = [json.loads(text) for path in sorted(work.glob("*.json")) if (text := path.read_text())]
    writer = csv.DictWriter(sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), [Path(each).absolute() for each in sys.argv[2:]])
