"""A search as one would write it by hand: Ray Tune with Optuna and reused actors, and a loop over tensors in memory.

speed.py runs it: python benchmarks/stock.py TENSORS METHOD TRIALS fp32|bf16
"""

import math
import sys
import tempfile
from typing import Any

import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from torch import nn
from torch.nn import functional as F

from raydebias.config.sections import Resources
from raydebias.launch.cluster import Cluster

BATCH = 256
EPOCHS = {"erm": 10, "meta_mixup": 2}


def trial(config: dict[str, Any], path: str, method: str, bf16: bool) -> None:
    torch.set_num_threads(1)
    data = torch.load(path, mmap=True)
    images, labels = data["images"], data["labels"]
    encoder = nn.Sequential(nn.Linear(images.shape[1], 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU())
    head = nn.Sequential(nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["weight_decay"], fused=True)
    steps = math.ceil(len(labels) / BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS[method] * steps)
    sets = [(data["conflicts"] == conflicting).nonzero()[:, 0] for conflicting in (False, True)]

    def meta_loss() -> torch.Tensor:
        biased, unbiased, first, second = (rows[torch.randint(len(rows), (BATCH,))] for rows in 2 * sets)
        rows = torch.cat([biased, unbiased])
        losses = F.cross_entropy(model(images[rows]), labels[rows], reduction="none").view(2, -1).mean(dim=1)
        weighted = torch.lerp(losses[0], losses[1], config["gamma"])
        gradients = torch.autograd.grad(weighted, list(head.parameters()), create_graph=True)
        stepped = {name: each - 1e-3 * g for (name, each), g in zip(head.named_parameters(), gradients, strict=True)}
        weight = torch.rand(BATCH, 1)
        mixed = torch.lerp(images[second], images[first], weight.to(images.dtype))
        targets = torch.lerp(F.one_hot(labels[second], 10).float(), F.one_hot(labels[first], 10).float(), weight)
        logits = torch.func.functional_call(head, stepped, encoder(mixed))
        return weighted + config["zeta"] * F.cross_entropy(logits, targets)

    for _ in range(EPOCHS[method]):
        for rows in torch.randperm(len(labels)).tensor_split(steps):
            with torch.autocast("cpu", torch.bfloat16, bf16):
                loss = F.cross_entropy(model(images[rows]), labels[rows]) if method == "erm" else meta_loss()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, bf16):
            correct = model(data["val_images"]).argmax(dim=1) == data["val_labels"]
        tune.report({"score": correct.float().mean().item()})


def main(path: str, method: str, trials: int, precision: str) -> None:
    ranges = {"lr": tune.loguniform(3e-3, 3e-2), "weight_decay": tune.loguniform(3e-3, 0.3)}
    if method == "meta_mixup":
        ranges |= {"gamma": tune.uniform(0.5, 0.99), "zeta": tune.loguniform(0.1, 10)}
    # Ray starts as it does for raydebias, which keeps it on loopback.
    with Cluster("local", Resources()) as cluster, tempfile.TemporaryDirectory() as scratch:
        cluster.connect()
        results = tune.Tuner(
            tune.with_parameters(trial, path=path, method=method, bf16=precision == "bf16"),
            param_space=ranges,
            tune_config=tune.TuneConfig("max", "score", OptunaSearch(), None, trials, 2, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
