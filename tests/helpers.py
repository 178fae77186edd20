"""Small spaces and data, and ways to run the product on them."""

import contextlib
import csv
import functools
import json
import logging
import math
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image, ImageDraw

from raydebias import Output
from raydebias.api import tuning
from raydebias.cli.main import main
from raydebias.config.sections import DataSpec, ModelSpec, ResolvedModel, ResolvedProxy, TrainSpec
from raydebias.examine.encoders import Encoder
from raydebias.examine.proxies.base import Findings, ProxyInputs, counts
from raydebias.images.dataset import Dataset, pixel_inputs
from raydebias.images.preparing import prepare
from raydebias.images.table import SPLITS
from raydebias.learners.base import EpochResult, Round
from raydebias.methods.registry import find_method
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.report.summary import Summary
from raydebias.report.verdict import verdicts
from raydebias.search import driver
from raydebias.store.findings import FindingsSummary, Probe
from raydebias.store.tables import encode_csv
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch
from raydebias.trials.job import JobResult
from raydebias.trials.run import run_job
from raydebias.wording.statement import Statement

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "raydebias"]
TINY = {
    "data": {"max_images": 300, "bias_ratio": 0.9},
    "proxy": {"epochs": 1, "scored_on": "val", "screen_labels": False},
    "train": {"epochs": 3, "min_steps": 1, "batch_size": 64, "lr": {"low": 1e-4, "high": 1e-2, "log": True}},
    "methods": {"erm": {}},
    "search": {"trials": 3, "final_seeds": 1, "concurrency": 1},
}


def space_file(folder, **sections):
    """TINY, with `methods` replaced and other sections updated."""
    tiny = TINY | {"proxy": {}} if sections.get("model", {}).get("pretrained") else TINY  # Ridge refuses GCE's keys.
    tree = tiny | {name: (tiny.get(name, {}) if name != "methods" else {}) | keys for name, keys in sections.items()}
    (path := Path(folder) / "space.yaml").write_text(json.dumps(tree))
    return path


def in_process(job):
    return run_job(job, DistContext())


def by_rate(job):
    return [1 / (1 + math.log(job.spec.train.lr / 3e-3) ** 2)] * job.spec.train.epochs


def scripted(scores=by_rate):
    """Real proxies and final runs, and trials that train nothing and report what `scores(job)` gives."""

    def reports_of(job):
        if job.kind != "trial":
            return in_process(job)
        rounds = []
        for epoch, found in enumerate(zip(*map(scores, job.trials.values()), strict=True), 1):
            results = {
                number: EpochResult(epoch, score, 1.0, {}) for number, score in zip(job.trials, found, strict=True)
            }
            rounds.append(Round(results, set(), {}))
        return [*rounds, JobResult()]

    return reports_of


def without_ray():
    """Searches run their jobs in this process, one after another."""
    return mock.patch.object(driver, "execute", functools.partial(driver.execute, reports_of=in_process))


def search(folder, reports_of=None, out=None, **sections):
    Path(folder).mkdir(exist_ok=True)
    plan, out = tuning.plan_search(space_file(folder, **sections), out or Path(folder) / "out", None, None, None)
    driver.execute(plan, out, "tune", None, reports_of=reports_of or in_process)
    return Output(str(out))


def cli(*words):
    """The command line in this process, without Ray."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with without_ray():
            return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    finally:
        logging.getLogger("raydebias").propagate = True
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run(*words, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(command, **options):
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "what was waited for never happened"
        time.sleep(0.05)
    return value


def outcomes(output):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in output.trials]


def recommendations(output):
    return [(verdict.label, verdict.model, verdict.shortcut) for verdict in verdicts(Summary(output))]


def said(statement):
    """All the sentences of a verdict's or an audit's statement, but its headline."""
    parts = Statement.model_validate(statement)
    return " ".join([*parts.warnings, *parts.data, *parts.model, *(step.text for step in parts.next), *parts.evidence])


def names_by_split(data):
    return {split: data.images.of_split(split).names for split in SPLITS}


def pixels_dataset(data, test=False):
    images = data.test if test else data.pooled
    return Dataset.of(images, data.summary, pixel_inputs(images, Pool()))


def unseen(data):
    return pixels_dataset(data, test=True).whole


@functools.cache
def digits_data(images=300, ratio=0.8, noise=0.0):
    return prepare(DataSpec(max_images=images, bias_ratio=ratio, label_noise=noise))


@functools.cache
def digits(images=300, ratio=0.8, noise=0.0):
    return pixels_dataset(digits_data(images, ratio, noise))


def build(name, params=None, dist=None, dataset=None, backbone="mlp", seed=0, **train):
    """A method on small data. The true colours stand in for the proxy's predictions."""
    method = find_method(name)
    factory = MethodFactory(dataset or digits(), ModelSpec(backbone=backbone), dist or DistContext())
    train = TrainSpec(**{"epochs": 2, "min_steps": 1, "batch_size": 64, "precision": "fp32"} | train)
    return factory.build(method, method.Config(**params or {}), train, seed, factory.train.bias)


def trained(name, params=None, seed=0, **options):
    method = build(name, params, seed=seed, **options)
    for epoch in range(method.run.train.epochs):
        train_epoch(method, epoch, seed)
    return method


def proxy_inputs(dataset, backbone="mlp", train=None, **settings):
    spec = ResolvedProxy(**{"kind": "gce", "scored_on": "enough_folds"} | settings)
    train = TrainSpec(precision="fp32", **train or {})
    return ProxyInputs(dataset, ResolvedModel(backbone=backbone), spec, train, DistContext())


def summary_of(**fields):
    """Of a clear shortcut, unless `fields` say otherwise."""
    usual = {"proxy_says": "found", "reason": "clear gain", "evidence": 1, "balance": 0.5, "images": 1000}
    usual |= {"train_conflicts": 40, "val_conflicts": 10, "suspects": 0, "probes": [Probe(name="one")]}
    return FindingsSummary(**usual | fields)


def findings_of(predictions, labels, suspects=None, folds=5, train_size=0, **fields):
    """`predictions` has a row for each probe."""
    suspects = torch.zeros_like(labels, dtype=torch.bool) if suspects is None else suspects
    probes = [Probe(name=f"probe {number}") for number in range(len(predictions))]
    counted = counts((predictions[0] != labels) & ~suspects, suspects, train_size)
    summary = summary_of(**{"probes": probes} | counted | fields)
    in_fold = torch.arange(len(labels)) % folds
    return Findings(summary, in_fold, suspects, predictions, torch.ones(predictions.shape), labels)


def save_noise(path, seed, size=8):
    """A picture that no other seed gives."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "png")
    return pixels.transpose(2, 0, 1)


def class_folders(folder, classes=("cat", "dog"), each=10, first_seed=0):
    names = [f"{label}/{number}.png" for label in classes for number in range(each)]
    for seed, name in enumerate(names, first_seed):
        save_noise(Path(folder) / name, seed)
    return names


def write_split(split, folder):
    """A prepared split as a plain folder of PNG files for each class."""
    for row, (pixels, label) in enumerate(zip(split.inputs, split.labels.tolist(), strict=True)):
        (parent := Path(folder) / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(parent / f"{row}.png", compress_level=1)


def shapes(folder, ratio=0.9, each=150, tested=40, wrong=0, grain=0):
    """Rings and bars, of which `ratio` in training have their class's tint. Returns the label file's rows."""
    rng, rows = np.random.default_rng(0), []
    Path(folder).mkdir(parents=True, exist_ok=True)
    mislabelled = set(rng.permutation(2 * each)[:wrong].tolist())
    for number in range(2 * (each + tested)):
        label, split = number % 2, "train" if number < 2 * each else "test"
        follows = number // 2 < ratio * each if split == "train" else number // 2 % 2
        tint = label if follows else 1 - label
        image = Image.new("RGB", (32, 32), tuple(rng.integers(0, 50, 3) + [(150, 40, 40), (40, 40, 150)][tint]))
        x, y = rng.integers(3, 12, 2).tolist()
        if label:
            ImageDraw.Draw(image).ellipse((x, y, x + 17, y + 17), outline="white", width=3)
        else:
            ImageDraw.Draw(image).rectangle((x + 7, y, x + 11, y + 17), fill="white")
        grainy = (image + rng.normal(0, grain, (32, 32, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(Path(folder) / f"{number}.png")
        named = ("bar", "ring")[label ^ (number in mislabelled)]
        rows.append({"path": f"{number}.png", "label": named, "split": split, "bias": ("red", "blue")[tint]})
    return rows


def on_scenes(folder, side=84, each=40, tested=8):
    """Plates with a ring or a cross. In training each class has its own scene, and in the test each has both."""
    rng, rows = np.random.default_rng(0), []
    Path(folder).mkdir(parents=True, exist_ok=True)
    down, across = np.mgrid[:168, :168]
    for number in range(2 * (each + tested)):
        label, split = number % 2, "train" if number < 2 * each else "test"
        scene = label if split == "train" else number // 2 % 2
        phase = rng.uniform(0, 40, 2)
        pattern = np.sin((across + phase[0]) / 3) * (np.sin((down + phase[1]) / 3) if scene else 1)
        pixels = (130 + 90 * pattern[..., None] + rng.normal(0, 20, (168, 168, 3))) * [(0.4, 1, 0.4), (1, 0.5, 1)][
            scene
        ]
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        x, y = rng.integers(66, 102, 2).tolist()
        draw = ImageDraw.Draw(image)
        draw.ellipse((x - 42, y - 42, x + 42, y + 42), fill=tuple(rng.integers(200, 256, 3).tolist()))
        if label:
            draw.ellipse((x - 18, y - 18, x + 18, y + 18), outline="black", width=7)
        else:
            draw.line((x - 18, y, x + 18, y, x, y, x, y - 18, x, y + 18), fill="black", width=7)
        image.resize((side, side), Image.Resampling.BILINEAR).save(Path(folder) / f"{number}.png")
        rows.append({"path": f"{number}.png", "label": ("cross", "ring")[label], "split": split, "bias": str(scene)})
    return rows


def read_splits(out):
    """The rows of an output folder's splits.csv, by path."""
    with (Path(out) / "splits.csv").open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def write_rows(path, rows, *columns):
    Path(path).write_text(encode_csv(rows, columns or list(rows[0])), encoding="utf-8")
    return path


def features_dataset(data, backbone, precision="fp32", device="cpu", test=False):
    encoder = Encoder(backbone, data.images.framing, precision, Pool(device))
    images, encoder = (data.test, encoder.as_saved()) if test else (data.pooled, encoder)
    return Dataset.of(images, data.summary, encoder.feature_inputs(images))
