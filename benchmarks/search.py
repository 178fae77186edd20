"""Whole commands: the same trials under raydebias, and under stock Ray Tune with Optuna (stock.py).

Run it alone: python benchmarks/search.py DATA_ROOT SOURCE:METHOD:TRIALS...
No trial is pruned, and each finds its data ready on disk. The stock search is given the true conflicts, and saves
nothing. raydebias fits its proxy, saves models and writes its report.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import usual
from stock import EPOCHS

from raydebias.config.sections import DataSpec

RATIO = 0.95
RANGES = {
    "erm": {},
    "meta_mixup": {"gamma": {"low": 0.5, "high": 0.99}, "zeta": {"low": 0.1, "high": 10, "log": True}},
}
CALL = "import sys, raydebias; raydebias.tune(sys.argv[1], out=sys.argv[2])"


def seconds(*words: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f}"


def measure(root: str, source: str, method: str, trials: int, folder: Path) -> list[str]:
    data = {"source": source, "root": root, "bias_ratio": RATIO}
    train = {
        "epochs": EPOCHS[method],
        "lr": {"low": 3e-3, "high": 3e-2, "log": True},
        "weight_decay": {"low": 3e-3, "high": 0.3, "log": True},
    }
    search = {"trials": trials, "sampler": "random", "grace": 1, "final_seeds": 0}
    space = folder / "space.yaml"
    space.write_text(json.dumps({"data": data, "train": train, "methods": {method: RANGES[method]}, "search": search}))
    dataset, _ = usual.datasets(DataSpec(**data))
    command = ["-m", "raydebias", "tune", "--space", space, "--out", folder / "command"]
    times = [seconds(*command), seconds("-c", CALL, space, folder / "call"), seconds(*command)]
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        tensors = {"conflicts": dataset.train.bias != dataset.train.labels}
        for prefix, split in (("", dataset.train), ("val_", dataset.val)):
            tensors[f"{prefix}images"] = (split.inputs.flatten(1) / 255).to(dtype)
            tensors[f"{prefix}labels"] = split.labels.clone()
        torch.save(tensors, folder / "data.pt")
        times.append(seconds(Path(__file__).with_name("stock.py"), folder / "data.pt", method, trials, precision))
    return times


if __name__ == "__main__":
    print("source,method,trials,command,python_call,command_again,stock_fp32,stock_bf16")
    for case in sys.argv[2:]:
        source, method, trials = case.split(":")
        with tempfile.TemporaryDirectory() as scratch:
            measured = measure(sys.argv[1], source, method, int(trials), Path(scratch))
        print(",".join([source, method, trials, *measured]), flush=True)
