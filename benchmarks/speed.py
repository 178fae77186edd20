"""Whole commands: the same trials under raydebias and under stock Ray Tune (stock.py), and a first search of photos.

No trial of the comparison is pruned. The stock search finds its data ready on disk, is given the true conflicts, and
saves nothing. raydebias prepares its data, fits its proxy, saves models and writes its report.
"""

import json
import random
import tempfile
from pathlib import Path

import tasks
import torch
from records import Measured, markdown, once, seconds
from stock import EPOCHS

from raydebias.config.sections import DataSpec
from raydebias.images.dataset import Dataset, pixel_inputs
from raydebias.images.preparing import prepare
from raydebias.pool import Pool
from raydebias.store.tables import Row

CASES = (("colored-digits", "erm", 24), ("colored-digits", "meta_mixup", 48), ("colored-mnist", "erm", 16))
RATIO = 0.95
RANGES = {
    "erm": {},
    "meta_mixup": {"gamma": {"low": 0.5, "high": 0.99}, "zeta": {"low": 0.1, "high": 10, "log": True}},
}
CALL = "import sys, raydebias; raydebias.tune(sys.argv[1], out=sys.argv[2])"
TUNE = ("-m", "raydebias", "tune", "--space")
PHOTOS = 1000


def save_tensors(spec: DataSpec, dtype: torch.dtype, path: Path) -> None:
    data = prepare(spec)
    dataset = Dataset.of(data.pooled, data.summary, pixel_inputs(data.pooled, Pool()))
    tensors = {"conflicts": dataset.train.bias != dataset.train.labels}
    for prefix, split in (("", dataset.train), ("val_", dataset.val)):
        tensors[f"{prefix}images"] = (split.inputs.flatten(1) / 255).to(dtype)
        tensors[f"{prefix}labels"] = split.labels.clone()
    torch.save(tensors, path)


def beside_stock(root: Path, source: str, method: str, trials: int) -> Row:
    data = {"source": source, "root": str(root), "bias_ratio": RATIO}
    train = {
        "epochs": EPOCHS[method],
        "lr": {"low": 3e-3, "high": 3e-2, "log": True},
        "weight_decay": {"low": 3e-3, "high": 0.3, "log": True},
    }
    search = {"trials": trials, "sampler": "random", "grace": 1, "final_seeds": 0}
    times = {"search": f"{trials} trials of {method} on {source}"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        space = folder / "space.yaml"
        sections = {"data": data, "train": train, "methods": {method: RANGES[method]}, "search": search}
        space.write_text(json.dumps(sections))
        times["command"] = seconds(*TUNE, space, "--out", folder / "command", cache=folder / "first")
        times["call"] = seconds("-c", CALL, space, folder / "call", cache=folder / "second")
        for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            save_tensors(DataSpec(**data), dtype, folder / "data.pt")
            stock = (Path(__file__).with_name("stock.py"), folder / "data.pt", method, trials, precision)
            times[f"stock_{precision}"] = seconds(*stock, cache=folder / "first")
    return times


def first_search(root: Path, names: str) -> Row:
    """Nothing is cached but the downloads."""
    paths = random.Random(0).sample(sorted((root / "bar/train").glob("*.jpg")), PHOTOS)
    rows = [{"path": str(path), "label": path.stem.rpartition("_")[0]} for path in paths]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table = tasks.write(folder / "labels.csv", rows, ("path", "label"))
        options = ("--data", table, "--set", f"model.names={names}", "--out", folder / "out")
        return {
            "search": f"photos, names {names}",
            "command": seconds(*TUNE, "own_images", *options, cache=folder / "c"),
        }


def speed(data: Path, work: Path) -> Measured:
    rows = [once(work / f"{case[0]}-{case[1]}", beside_stock, data, *case) for case in CASES]
    named, nameless = (once(work / f"photos-{names}", first_search, data, names) for names in ("auto", "none"))
    header = ["Seconds for", "`raydebias tune`", "The Python call", "Stock, in fp32", "Stock, in bf16"]
    note = (
        f"A first `own_images` search of {PHOTOS:,} of BAR's photos took {named['command']:.0f} seconds, "
        f"and {nameless['command']:.0f} with `model.names=none`."
    )
    return [*rows, named, nameless], {"speed": f"{markdown(header, [list(row.values()) for row in rows])}\n\n{note}"}
