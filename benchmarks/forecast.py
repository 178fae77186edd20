"""What `--dry-run` forecasts for shipped spaces, against the time that they take with an empty cache.

Usage: python benchmarks/forecast.py DATA_ROOT WORK [NAME...]. It resumes, and prints forecast.csv.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ONE_RATIO = "--set matrix.data.bias_ratio=[0.99]"
# Most are cut down to a few minutes.
CASES = {
    "meta_mixup": "",
    "selecmix": ONE_RATIO,
    "colored_mnist": "",
    "all_methods": "--trials 2 --set data.max_images=8000 --set search.final_seeds=1",
    "corrupted_cifar10": f"{ONE_RATIO} --trials 1 --set data.max_images=1000 --set train.epochs=2"
    " --set train.min_steps=1 --set search.final_seeds=1",
    "multi_worker": "--trials 3 --set search.final_seeds=1",
    "own_images": "--data {root}/pacs/tasks/four-biased-0.csv --set data.max_images=500",
    "bar": "--trials 8",
    "label_noise": "--set matrix.data.label_noise=[0.05] --set data.max_images=20000",
    "selecmix_ablations": f"{ONE_RATIO} --trials 2 --set data.max_images=10000 --set search.final_seeds=1",
    "meta_mixup_ablations": "--trials 2 --set data.max_images=10000 --set search.final_seeds=1",
    "meta_mixup_paper": f"{ONE_RATIO} --set train.epochs=15",
    "cifar10_frozen": f"{ONE_RATIO} --set data.max_images=500",
    "own_images_finetune": "--data {root}/pacs/tasks/two-biased-0.csv --set data.max_images=200 --trials 1"
    " --set search.final_seeds=1",
    "zeta_ablation": "--data {root}/pacs/tasks/two-biased-0.csv",
}
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}


def measure(root: Path, work: Path, space: str) -> dict[str, object]:
    options = [word.format(root=root) for word in CASES[space].split()]
    command = [sys.executable, "-m", "raydebias", "tune", "--space", space, "--set", f"data.root={root}", *options]
    command += ["--out", str(work / "out")]
    environment = os.environ | {"RAYDEBIAS_CACHE": str(work / "cache")}
    for name in ("out", "cache"):
        shutil.rmtree(work / name, ignore_errors=True)
    printed = subprocess.check_output([*command, "--dry-run"], env=environment, text=True)
    parts = re.findall(r"([\d.]+) (seconds|minutes|hours)\b", printed.partition("Estimated time")[2])
    forecast = sum(float(count) * SECONDS[unit] for count, unit in parts)
    record = work / f"{space}.seconds"
    if not record.exists():
        started = time.monotonic()
        with (work / f"{space}.log").open("w") as log:
            subprocess.run(command, env=environment, check=True, stdout=log, stderr=log)
        record.write_text(f"{time.monotonic() - started:.0f}")
    taken = int(record.read_text())
    return {"space": space, "forecast": round(forecast), "taken": taken, "ratio": round(forecast / taken, 2)}


def main(root: Path, work: Path, names: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    table = csv.DictWriter(sys.stdout, ["space", "forecast", "taken", "ratio"], lineterminator="\n")
    table.writeheader()
    for space in names or CASES:
        table.writerow(measure(root, work, space))
        sys.stdout.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
