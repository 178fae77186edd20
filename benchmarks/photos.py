"""`own_images` on the tasks of tasks.py. Two tasks run side by side, each with its jobs in one process."""

import functools
import json
import multiprocessing
import random
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from unittest import mock

import tasks
import torch
from records import Measured, markdown, once, percent, select
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

import raydebias
from raydebias.maths.calibration import offsets_for_shares
from raydebias.parallel import DistContext
from raydebias.search import driver
from raydebias.store import layout
from raydebias.store.tables import Row
from raydebias.trials import run

DRAWS = (1, 2, 3)
PLAIN = ["model.names=none", "model.ignore=none", "methods=[erm]"]
WAYS = {"plain": PLAIN, "nameless": ["model.names=none"], "default": []}
METHODS = ("erm", "selecmix", "meta_mixup", "logit_adjust", "heads")
LABELS = 24
SAMPLES = 3
SKEWED = 0.7  # One class's share of the new site, where the shares are not the same.


def search(out: Path, settings: list[str]) -> tuple[dict, list[Row], run.Job, Tensor]:
    """The verdict, the final runs, and the recommended model's job and test logits."""
    finals = {}
    finish = run._finish

    def keep(job, trial, inputs, validation, trained):
        finish(job, trial, inputs, validation, trained)
        if job.test:
            folder = job.model_folder(trial)
            temperature = folder.read_json(layout.MODEL_CARD)["temperature"]
            finals[str(folder)] = job, trained.predict(job.test.inputs).detach() / temperature

    in_process = functools.partial(driver.execute, reports_of=lambda job: run.run_job(job, DistContext()))
    shutil.rmtree(out, ignore_errors=True)
    with mock.patch.object(run, "_finish", keep), mock.patch.object(driver, "execute", in_process):
        results = raydebias.tune("own_images", out=out, overrides=settings).results
    (verdict,) = json.loads((out / layout.VERDICT).read_bytes())
    shutil.rmtree(out)
    return verdict, results, *finals[str(out / verdict["model"])]


def described(verdict: dict) -> Row:
    ignores = " ".join(verdict["ignores"])
    return {"recommended": verdict["label"], "starts_from_names": verdict["starts_from_names"], "ignores": ignores}


def over_groups(final: Row) -> float:
    """BAR has no groups."""
    return final.get("test_group_mean_accuracy") or final["test_accuracy"]


def with_shortcut(out: Path, settings: list[str]) -> Row:
    verdict, results, _, _ = search(out, settings)
    (chosen,) = select(results, model=verdict["model"])
    by_method = {label: fmean(map(over_groups, runs)) for label in METHODS if (runs := select(results, label=label))}
    scores = {"accuracy": over_groups(chosen), "worst_group": chosen.get("test_worst_group_accuracy")}
    return described(verdict) | scores | by_method


def balanced(labels: Tensor, logits: Tensor) -> float:
    return balanced_accuracy_score(labels, logits.argmax(dim=1))


def without_labels(out: Path, settings: list[str]) -> Row:
    verdict, _, job, logits = search(out, settings)
    labels = job.test.labels
    shares = job.dataset.labels.bincount() / len(job.dataset.labels)
    # Each class in turn is made the common one, and the shares are still said to be the same.
    changes = []
    for label in labels.unique():
        others = (labels != label).nonzero()[:, 0]
        others = others[torch.randperm(len(others), generator=torch.Generator().manual_seed(0))]
        own = (labels == label).nonzero()[:, 0]
        rows = torch.cat([own, others[: round(len(own) * (1 - SKEWED) / SKEWED)]])
        moved = logits[rows] + offsets_for_shares(logits[rows], shares)
        before, after = ((each.argmax(dim=1) == labels[rows]).double().mean() for each in (logits[rows], moved))
        changes.append(float(after - before))
    return described(verdict) | {
        "accuracy": balanced(labels, logits),
        "same_shares": balanced(labels, logits + offsets_for_shares(logits, shares)),
        "skewed_change": fmean(changes),
    }


def with_labels(out: Path, settings: list[str], task: Path) -> Row:
    """The labels are simulated: they are the true ones of random images of the new site."""
    at_site = select(tasks.read(task / "labels.csv", "group"), split="test")
    sample = random.Random(out.name).sample(at_site, LABELS)
    labelled = tasks.write(out.with_name(f"{out.name}.csv"), sample, ("path", "label", "group"))
    verdict, _, job, logits = search(out, [*settings, f"data.target_images={labelled}"])
    logistic = LogisticRegression(class_weight="balanced", max_iter=1000).fit(job.dataset.inputs, job.dataset.labels)
    return {
        **described(verdict),
        "accuracy": balanced(job.test.labels, logits),
        "logistic": balanced_accuracy_score(job.test.labels, logistic.predict(job.test.inputs)),
        **verdict["at_target"],
    }


def measure_task(name: str, data: Path, work: Path) -> list[Row]:
    torch.set_num_threads(1)
    rows = []
    for draw in DRAWS:
        folder = work / f"{name}-{draw}"
        settings = (tasks.SHORTCUTS | tasks.SITES)[name].settings(data, draw, folder)
        unnamed = [setting for setting in settings if not setting.startswith("data.descriptions")]
        runs: list[tuple[str, Callable[..., Row], list]]
        if name in tasks.SHORTCUTS:
            runs = [(way, with_shortcut, [settings + changes]) for way, changes in WAYS.items()]
        else:
            runs = [("plain", without_labels, [unnamed + PLAIN]), ("default", without_labels, [settings])]
            runs += SAMPLES * [("labelled", with_labels, [settings, folder])]
        for number, (way, measure, arguments) in enumerate(runs):
            out = work / f"{name}-{draw}-{number}-{way}"
            rows.append({"task": name, "draw": draw, "way": way} | once(out, measure, out, *arguments))
    return [{key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()} for row in rows]


def measure_tasks(names: list[str], data: Path, work: Path) -> list[Row]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return [row for rows in pool.map(functools.partial(measure_task, data=data, work=work), names) for row in rows]


def shortcuts(data: Path, work: Path) -> Measured:
    rows = measure_tasks(list(tasks.SHORTCUTS), data, work)
    by_way = []
    by_method = []
    for name, task in tasks.SHORTCUTS.items():
        ways = {way: select(rows, task=name, way=way) for way in WAYS}
        accuracies = [percent(runs, "accuracy") for runs in ways.values()]
        by_way.append([task.title, *accuracies, percent(ways["default"], "worst_group")])
        if all(label in row for row in ways["nameless"] for label in METHODS):
            by_method.append([task.title, *(percent(ways["nameless"], label) for label in METHODS)])
    header = ["Task", "Plain", "`model.names=none`", "Defaults", "Their worst group"]
    return rows, {"photos": markdown(header, by_way), "photo_methods": markdown(["Task", *METHODS], by_method)}


def sites(data: Path, work: Path) -> Measured:
    rows = measure_tasks(list(tasks.SITES), data, work)
    lines = []
    for name, task in tasks.SITES.items():
        plain, default, labelled = (select(rows, task=name, way=way) for way in ("plain", "default", "labelled"))
        unlabelled = [percent(plain, "accuracy"), percent(default, "accuracy"), percent(default, "same_shares")]
        lines.append([task.title, *unlabelled, percent(labelled, "accuracy"), percent(labelled, "logistic")])
    labelled = select(rows, way="labelled")
    held = sum(row["low"] <= row["accuracy"] <= row["high"] for row in labelled)
    width = 100 * fmean(row["high"] - row["low"] for row in labelled)
    changes = [float(percent(select(rows, task=name, way="default"), "skewed_change")) for name in tasks.SITES]
    header = ["Task", "Plain", "Defaults", "`--shares same`", f"{LABELS} labels", "Logistic regression"]
    notes = (
        f"- The verdict's interval held the true figure in {held} of {len(labelled)} runs. "
        f"It was {width:.0f} points wide on average.\n"
        f"- Where one class is really {SKEWED:.0%} of the new site, `--shares same` changes plain accuracy by "
        f"{fmean(changes):+.1f} points on average, and by {min(changes):+.1f} at worst."
    )
    return rows, {"sites": f"{markdown(header, lines)}\n\n{notes}"}
