"""Time and memory to prepare a folder of JPEG files, and one ten times as large. Linux only.

Run it alone: python benchmarks/preparation.py
"""

import multiprocessing
import os
import re
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from PIL import Image


def write_photos(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        (parent := folder / f"class-{number % 5}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(
            (320, 240), Image.Resampling.BILINEAR
        )
        image.save(parent / f"{number}.jpg")


def prepare(folder: Path, answer: Connection) -> None:
    os.environ["RAYDEBIAS_CACHE"] = str(folder / "cache")
    from raydebias.config.sections import DataSpec
    from raydebias.data import own, sources  # noqa: F401 (imports are not what is timed)
    from raydebias.data.readers import choose  # noqa: F401

    start = time.perf_counter()
    sources.prepare(DataSpec(source=str(folder / "photos")))
    answer.send(time.perf_counter() - start)


def measure(count: int, folder: Path) -> str:
    write_photos(folder / "photos", count)
    receiver, sender = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=prepare, args=(folder, sender))).start()
    kilobytes = 0
    while not receiver.poll(0.02):
        # Anonymous memory, which leaves mapped files out.
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if found is None:
            raise SystemExit("Preparing failed.")
        kilobytes = max(kilobytes, int(found[1]))
    seconds = receiver.recv()
    process.join()
    return f"{count},{seconds:.1f},{kilobytes / 1e3:.0f}"


if __name__ == "__main__":
    print("images,seconds,megabytes")
    for images in (2000, 20_000):
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(images, Path(scratch)), flush=True)
