"""A frozen search's time and memory on 20,000 and 200,000 small photos, and the rate of encoding. Linux only.

Run it alone: python benchmarks/scale.py DATA_ROOT [encoding|search]...
The photos are crops of those in DATA_ROOT/dogs_cats.
"""

import contextlib
import csv
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from raydebias.examine.encoders import Encoder
from raydebias.images.preparing import prepare

SPACE = """
model: {backbone: resnet18.a1_in1k, pretrained: true, frozen: true}
train: {epochs: 1}
methods: [erm, lff, heads]
search: {final_seeds: 1}
"""
SIDE = 168
ENCODED = 1500


def write_photos(root: Path, folder: Path, count: int, side: int) -> None:
    rng = np.random.default_rng(0)
    rows = list(csv.DictReader((root / "dogs_cats/all.csv").read_text().splitlines()))
    stride = max(len(rows) // count, 1)
    for at, row in enumerate(rows[::stride][:count]):
        parent = folder / row["label"]
        parent.mkdir(parents=True, exist_ok=True)
        with Image.open(root / "dogs_cats" / row["path"]) as photo:
            photo = photo.resize((2 * side, 2 * side))
        for number in range(at, count, min(len(rows), count)):
            box = (*rng.uniform(0, side / 2, 2), *rng.uniform(1.5 * side, 2 * side, 2))
            photo.resize((side, side), Image.Resampling.NEAREST, box).save(parent / f"{number}.jpg")


def private_bytes(process: psutil.Process) -> int:
    """Anonymous memory, which leaves mapped files out."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:  # It has ended.
        return 0
    kilobytes = re.search(r"RssAnon:\s*(\d+)", status)
    return 1024 * int(kilobytes[1]) if kilobytes else 0


def search(root: Path, count: int, folder: Path) -> None:
    write_photos(root, folder / "photos", count, 48)
    (folder / "space.yaml").write_text(SPACE)
    command = [sys.executable, "-m", "raydebias", "tune", "--space=space.yaml", "--data=photos"]
    start = time.perf_counter()
    largest = 0
    total = 0
    environment = os.environ | {"RAYDEBIAS_CACHE": str(folder / "cache")}
    with psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [private_bytes(process) for process in (driver, *driver.children(recursive=True))]
                largest = max(largest, *sizes)
                total = max(total, sum(sizes))
            time.sleep(0.25)
    if driver.returncode:
        sys.exit("The search failed.")
    print(f"seconds for {count} photos,{time.perf_counter() - start:.0f}")
    print(f"private megabytes of the largest process for {count} photos,{largest / 1e6:.0f}")
    print(f"private megabytes of all processes for {count} photos,{total / 1e6:.0f}", flush=True)


def encoding_rate(folder: Path, cores: list[int]) -> float:
    """Images a second, decoding included, from when each core has ended its first chunk."""
    os.sched_setaffinity(0, cores)
    os.environ |= {"RAYDEBIAS_CACHE": str(folder / f"cache-{len(cores)}"), "OMP_NUM_THREADS": "1"}
    from raydebias.config.sections import DataSpec, Resources
    from raydebias.launch.cluster import Cluster
    from raydebias.models.choice import DEFAULT_BACKBONE
    from raydebias.models.frozen import FrozenBackbone
    from raydebias.progress import log

    dataset = prepare(DataSpec(source=str(folder / "photos")))
    seen = []
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: seen.append((time.perf_counter(), record.progress.done)))
    with Cluster("local", Resources(gpus=0)) as cluster:
        backbone = FrozenBackbone(DEFAULT_BACKBONE, (3, SIDE, SIDE), None)
        Encoder(backbone, dataset.images.framing, "auto", cluster).encode(dataset.images)
    start, before = seen[len(cores) - 1]
    end, after = seen[-1]
    return (after - before) / (end - start)


def bare_rate(core: int) -> float:
    """Images a second, were DINOv2-S's operations all as quick as one large matrix product."""
    os.sched_setaffinity(0, [core])
    import torch

    from raydebias.methods.context import DTYPES
    from raydebias.training.hardware import precision_on

    torch.set_num_threads(1)
    tokens = (SIDE // 14) ** 2 + 5
    width = 384
    dtype = DTYPES[precision_on("auto", torch.device("cpu"))]
    operations = 2 * tokens * width * (12 * (12 * width + 2 * tokens) + 3 * 14**2)
    left = torch.rand(12 * tokens, width, dtype=dtype)
    right = torch.rand(4 * width, width, dtype=dtype)
    start = time.perf_counter()
    products = 0
    while (seconds := time.perf_counter() - start) < 8:
        products += (left @ right.T).numel() * 2 * width
    return products / seconds / operations


def encoding(root: Path, folder: Path) -> None:
    write_photos(root, folder / "photos", ENCODED, SIDE)
    for count in (1, 2):
        cores = sorted(os.sched_getaffinity(0))[:count]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            print(f"bare images a second on {len(cores)} cores,{sum(pool.map(bare_rate, cores)):.1f}")
            rate = pool.submit(encoding_rate, folder, cores).result()
            print(f"encoded images a second on {len(cores)} cores,{rate:.1f}", flush=True)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    parts = sys.argv[2:] or ["encoding", "search"]
    print("measure,value")
    if "encoding" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            encoding(data, Path(scratch))
    if "search" in parts:
        for images in (20_000, 200_000):
            with tempfile.TemporaryDirectory() as scratch:
                search(data, images, Path(scratch))
