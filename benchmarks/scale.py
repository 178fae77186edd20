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

SPACE = """
model: {backbone: resnet18.a1_in1k, pretrained: true, frozen: true}
train: {epochs: 1}
methods: [erm, lff, heads]
search: {final_seeds: 1}
"""
SIDE, ENCODED = 168, 1500


def write_photos(root: Path, folder: Path, count: int, side: int) -> None:
    rng, rows = np.random.default_rng(0), list(csv.DictReader((root / "dogs_cats/all.csv").read_text().splitlines()))
    for at, row in enumerate(rows[:: max(len(rows) // count, 1)][:count]):
        (parent := folder / row["label"]).mkdir(parents=True, exist_ok=True)
        with Image.open(root / "dogs_cats" / row["path"]) as photo:
            photo = photo.resize((2 * side, 2 * side))
        for number in range(at, count, min(len(rows), count)):
            box = (*rng.uniform(0, side / 2, 2), *rng.uniform(1.5 * side, 2 * side, 2))
            photo.resize((side, side), Image.Resampling.NEAREST, box).save(parent / f"{number}.jpg")


def private_bytes(process: psutil.Process) -> int:
    """Anonymous memory, which leaves mapped files out."""
    with contextlib.suppress(OSError, TypeError):
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    return 0


def search(root: Path, count: int, folder: Path) -> None:
    write_photos(root, folder / "photos", count, 48)
    (folder / "space.yaml").write_text(SPACE)
    command = [sys.executable, "-m", "raydebias", "tune", "--space=space.yaml", "--data=photos"]
    start, largest, total = time.perf_counter(), 0, 0
    environment = os.environ | {"RAYDEBIAS_CACHE": str(folder / "cache")}
    with psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [*map(private_bytes, (driver, *driver.children(recursive=True)))]
                largest, total = max(largest, *sizes), max(total, sum(sizes))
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
    from raydebias.data import sources
    from raydebias.launch.cluster import Cluster
    from raydebias.models.choice import DEFAULT_BACKBONE
    from raydebias.models.frozen import FrozenBackbone
    from raydebias.progress import log
    from raydebias.training.features import encoded

    dataset, seen = sources.prepare(DataSpec(source=str(folder / "photos"))), []
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: seen.append((time.perf_counter(), record.progress.done)))
    with Cluster("local", Resources(gpus=0)) as cluster:
        encoded(dataset, FrozenBackbone(DEFAULT_BACKBONE, (3, SIDE, SIDE), None), "auto", cluster)
    (start, before), (end, after) = seen[len(cores) - 1], seen[-1]
    return (after - before) / (end - start)


def bare_rate(core: int) -> float:
    """Images a second, were DINOv2-S's operations all as quick as one large matrix product."""
    os.sched_setaffinity(0, [core])
    import torch

    from raydebias.methods.context import DTYPES
    from raydebias.training.hardware import precision_on

    torch.set_num_threads(1)
    tokens, width, dtype = (SIDE // 14) ** 2 + 5, 384, DTYPES[precision_on("auto", torch.device("cpu"))]
    operations = 2 * tokens * width * (12 * (12 * width + 2 * tokens) + 3 * 14**2)
    left, right = torch.rand(12 * tokens, width, dtype=dtype), torch.rand(4 * width, width, dtype=dtype)
    start, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 8:
        products += (left @ right.T).numel() * 2 * width
    return products / seconds / operations


def encoding(root: Path, folder: Path) -> None:
    write_photos(root, folder / "photos", ENCODED, SIDE)
    for cores in (sorted(os.sched_getaffinity(0))[:count] for count in (1, 2)):
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            print(f"bare images a second on {len(cores)} cores,{sum(pool.map(bare_rate, cores)):.1f}")
            rate = pool.submit(encoding_rate, folder, cores).result()
            print(f"encoded images a second on {len(cores)} cores,{rate:.1f}", flush=True)


if __name__ == "__main__":
    data, parts = Path(sys.argv[1]), sys.argv[2:] or ["encoding", "search"]
    print("measure,value")
    if "encoding" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            encoding(data, Path(scratch))
    for images in (20_000, 200_000) if "search" in parts else ():
        with tempfile.TemporaryDirectory() as scratch:
            search(data, images, Path(scratch))
