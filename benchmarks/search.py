"""A search's overhead and memory, and its time to a good model beside stock Ray Tune with Optuna.

Run it alone: python benchmarks/search.py DATA_ROOT TRIALS, with as many trials as take three minutes.
Both search logit_adjust on Colored MNIST at 0.99, from the same first trial. Each finds its data ready on disk,
and the stock search is given the proxy's predictions, for which raydebias has to train.
"""

import contextlib
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import usual
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import raydebias
from raydebias.config.sections import DataSpec, Resources
from raydebias.data import sources
from raydebias.data.batches import as_float
from raydebias.data.dataset import Dataset
from raydebias.launch.cluster import Cluster
from raydebias.maths.shortcut import balance_for, balanced_accuracy
from raydebias.maths.weighting import log_class_given
from raydebias.selection.proxies.registry import load_proxy
from raydebias.store import layout
from raydebias.store.folder import Folder

GOAL = 0.85
EPOCHS = 15
SPACE = f"""
data: {{source: colored-mnist, bias_ratio: 0.99}}
train:
  epochs: {EPOCHS}
  lr: {{low: 5e-4, high: 8e-3, log: true}}
  weight_decay: {{low: 1e-2, high: 1, log: true}}
methods:
  logit_adjust: {{eta: {{low: 0.8, high: 1.5}}}}
search: {{final_seeds: 0}}
"""
# Every trial keeps its model, so that all can be tested once the search is over.
KEEPING_ALL = """
import sys, raydebias
from raydebias.search import coordinator, study
coordinator.KEPT_MODELS = study.KEPT_MODELS = sys.maxsize
raydebias.tune(sys.argv[1], out=sys.argv[2], overrides=sys.argv[3:])
"""


def trial_memory(driver: psutil.Process) -> int:
    """The most private memory that any of the driver's descendants holds now. Trials are the largest."""
    sizes = [0]
    with contextlib.suppress(psutil.Error):
        sizes += [child.memory_full_info().uss for child in driver.children(True)]
    return max(sizes)


def ours(dataset: Dataset, root: str, trials: int, folder: Path) -> dict[str, float]:
    space = folder / "space.yaml"
    space.write_text(SPACE)
    out = folder / "out"
    start = time.time()
    memory = 0
    overrides = [f"data.root={root}", f"search.trials={trials}"]
    with subprocess.Popen([sys.executable, "-c", KEEPING_ALL, space, out, *overrides]) as driver:
        while driver.poll() is None:
            memory = max(memory, trial_memory(psutil.Process(driver.pid)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(5)
    seconds = time.time() - start
    test = dataset.unseal_test()
    images = as_float(test.inputs, torch.float32)
    reached = []
    for path in out.glob(f"{layout.KEPT_TRIALS}/*/*/{layout.WEIGHTS}"):
        predictions = raydebias.load_model(path.parent)(images).argmax(dim=1)
        if (predictions == test.labels).float().mean() >= GOAL:
            reached.append(path.stat().st_mtime - start)
    in_trials = sum(trial["seconds"] for trial in raydebias.Output(out).trials)
    return {
        "search seconds": seconds,
        "percent of core time outside trials": 100 * (1 - in_trials / seconds / psutil.cpu_count()),
        "private megabytes for a trial": memory / 1e6,
        "seconds to the goal": min(reached, default=math.inf),
    }


def stock_trial(config: dict[str, Any], folder: Path, prior: torch.Tensor) -> None:
    train = usual.loader(folder / "train")
    val = usual.loader(folder / "val")
    model = usual.network()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["weight_decay"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(train))
    for epoch in range(1, EPOCHS + 1):
        for images, targets in train:
            optimizer.zero_grad()
            logits = model(images) + config["eta"] * prior[targets // 10]
            torch.nn.functional.cross_entropy(logits, targets % 10).backward()
            optimizer.step()
            schedule.step()
        predictions, targets = usual.predict(model, val)
        labels = targets % 10
        conflicts = targets // 10 != labels
        score = balanced_accuracy(predictions == labels, labels, conflicts, balance_for(10), 10)
        torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
        finished = time.time()
        reached = False
        if epoch == EPOCHS:  # Only to stop the clock: the searcher sees the score alone.
            predictions, labels = usual.predict(model, usual.loader(folder / "test"))
            reached = (predictions == labels).float().mean().item() >= GOAL
        tune.report({"score": score, "reached": finished if reached else math.inf})


class AtTheGoal(tune.Stopper):
    reached = math.inf

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.reached = min(self.reached, result["reached"])
        return False

    def stop_all(self) -> bool:
        return self.reached < math.inf


def stock(dataset: Dataset, trials: int, folder: Path) -> float:
    (fitted,) = (folder / "out" / layout.PROXIES).iterdir()
    findings = load_proxy(Folder.at(fitted), "gce", torch.device("cpu")).findings
    on_train, on_val = findings.guesses(dataset.pooled.labels).tensor_split([len(dataset.train)])
    for name, split, guesses in (("train", dataset.train, on_train), ("val", dataset.val, on_val)):
        usual.write_images(split, folder / name, (10 * guesses + split.labels).tolist())
    usual.write_images(dataset.unseal_test(), folder / "test")
    prior = log_class_given(on_train, dataset.train.labels, 10, 1).float()
    ranges = {
        "lr": tune.loguniform(5e-4, 8e-3),
        "weight_decay": tune.loguniform(1e-2, 1),
        "eta": tune.uniform(0.8, 1.5),
    }
    first = {key.rpartition(".")[2]: value for key, value in raydebias.Output(folder / "out").trials[0].items()}
    searcher = OptunaSearch(points_to_evaluate=[{name: first[name] for name in ranges}])
    scheduler = ASHAScheduler(max_t=EPOCHS, grace_period=EPOCHS // 3)
    ray.cloudpickle.register_pickle_by_value(usual)
    start = time.time()
    subprocess.run([sys.executable, "-c", "import optuna, ray.tune, torchvision"], check=True)  # Imports count too.
    with Cluster("local", Resources()) as cluster:
        cluster.connect()
        results = tune.Tuner(
            tune.with_parameters(stock_trial, folder=folder, prior=prior),
            param_space=ranges,
            tune_config=tune.TuneConfig("max", "score", searcher, scheduler, trials),
            run_config=tune.RunConfig(storage_path=str(folder / "stock"), stop=AtTheGoal(), verbose=0),
        ).fit()
    return min(result.metrics.get("reached", math.inf) for result in results if result.metrics) - start


if __name__ == "__main__":
    data = sources.prepare(DataSpec(source="colored-mnist", root=sys.argv[1]))
    count = int(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        figures = ours(data, sys.argv[1], count, Path(scratch))
        with contextlib.redirect_stdout(sys.stderr):
            figures["stock seconds to the goal"] = stock(data, count, Path(scratch))
    print("measure,value")
    for name, value in figures.items():
        print(f"{name},{value:.1f}")
