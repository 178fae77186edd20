"""Time for each trial and the driver's memory, at 100 and at 1,000 tiny trials.

Run it alone: python benchmarks/many_trials.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SPACE = """
data: {max_images: 64}
proxy: {epochs: 1}
train: {epochs: 2, lr: {low: 1e-4, high: 1e-1, log: true}, weight_decay: {low: 1e-3, high: 1, log: true}}
methods: [erm]
search: {final_seeds: 0}
"""


def started_at(events: Path) -> float:
    """The time in the name of a TensorBoard file."""
    seconds, fraction = events.name.split(".")[3:5]
    return float(f"{seconds}.{fraction}")


def measure(trials: int, folder: Path) -> str:
    space = folder / "space.yaml"
    space.write_text(SPACE)
    out = folder / "out"
    command = [sys.executable, "-m", "raydebias", "tune", f"--space={space}", f"--out={out}", f"--trials={trials}"]
    memory = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            memory = max(memory, psutil.Process(driver.pid).memory_info().rss)
            time.sleep(0.5)
    if driver.returncode:
        sys.exit(f"The search ended with status {driver.returncode}.")
    # From the 20th trial's start to the last one's, which leaves Ray's start-up out.
    starts = sorted(started_at(path) for path in out.glob("tensorboard/*/*/events*"))[19:]
    seconds_each = (starts[-1] - starts[0]) / (len(starts) - 1)
    weights = list(out.glob("best-trials/**/*.safetensors")) + list(out.glob("checkpoints/**/*.safetensors"))
    return f"{trials},{seconds_each:.3f},{memory / 1e6:.0f},{len(weights)}"


if __name__ == "__main__":
    print("trials,seconds_per_trial,driver_megabytes,weight_files")
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(count, Path(scratch)), flush=True)
