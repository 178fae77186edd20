"""A dataset as a frozen backbone sees it. Each picture is encoded once, whichever dataset lists it."""

import contextlib
import copy
import json
import math
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from raydebias.config.sections import ModelSpec
from raydebias.data import sources
from raydebias.data.batches import as_float
from raydebias.data.chunks import Chunk, rows_in_a_chunk
from raydebias.data.dataset import INFO, POOLED, Dataset, allocate
from raydebias.data.picture_store import PictureStore
from raydebias.data.pictures import file_stamp
from raydebias.errors import RunError
from raydebias.models.frozen import DEPTHS, FrozenBackbone, magnitude
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter
from raydebias.store import cache
from raydebias.training.hardware import choose_device, full_precision, precision_on

# Input values in one batch: on a CPU, few enough that a layer's activations stay in its cache.
BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}
SECONDS_FOR_A_PIXEL = 1e-6  # Of a small backbone on one core.


def remembered_backbone(dataset: Dataset, model: ModelSpec) -> FrozenBackbone:
    """While its download is untouched, it is loaded only for new pictures: importing timm takes seconds."""
    from huggingface_hub import try_to_load_from_cache

    backbone = FrozenBackbone(model.backbone, tuple(dataset.info["shape"]), model.input_size)
    if isinstance(file := try_to_load_from_cache(f"timm/{model.backbone}", "model.safetensors"), str):
        key = cache.digest(vars(backbone), file, file_stamp(Path(file)), DEPTHS, version("timm"), torch.__version__)
        folder = cache.entry("backbones", key, lambda new: (new / INFO).write_text(json.dumps(backbone.facts)))
        with contextlib.suppress(OSError, ValueError):  # Damaged, it is only loaded after all.
            backbone.facts = json.loads((folder / INFO).read_bytes())
    return backbone


def encoded(dataset: Dataset, backbone: FrozenBackbone, precision: str, pool: Pool) -> Dataset:
    """The dataset with features as its inputs. Those of test images are never in bf16."""
    facts, side, framing = backbone.facts, backbone.input_size or dataset.image_size, dataset.framing
    # What `auto` stands for on a GPU is known only where the GPU is.
    kind = "cpu" if pool.device == "cpu" else "cuda"
    precision = precision_on(precision, torch.device(kind)) if kind == "cpu" else precision
    about, test_about = (
        (facts["weights"]["digest"], (3, side, side), *framing.key, DEPTHS, each, kind)
        for each in (precision, full_precision(precision))
    )

    def build(folder: Path) -> None:
        pooled = _Target.of(precision, about)
        test = pooled if test_about == about else _Target.of(full_precision(precision), test_about)
        _encode_new(dataset, backbone, {"train": pooled, "val": pooled, "test": test}, pool)
        for path in dataset.folder.iterdir():
            if not path.name.endswith("-inputs.npy"):
                shutil.copyfile(path, folder / path.name)
        widths = {"inputs": facts["features"], "views": sum(facts["views"].values())}
        for split, target in ((POOLED, pooled), ("test", test)):
            keys = dataset.keys(split)
            for part, store in (("inputs", target.inputs), ("views", target.views)):
                store.get(keys, allocate(folder / f"{split}-{part}.npy", (len(keys), widths[part]), np.float32))
        info = dataset.info | {"backbone": facts["weights"], "features": cache.digest(about), "views": facts["views"]}
        (folder / INFO).write_text(json.dumps(info), encoding="utf-8")

    return sources.stored(cache.digest(dataset.folder.name, about, test_about), build)


@dataclass(frozen=True)
class _Target:
    """Where the features and views of one precision are kept."""

    precision: str
    inputs: PictureStore
    views: PictureStore

    @classmethod
    def of(cls, precision: str, about: tuple) -> "_Target":
        return cls(precision, PictureStore("features", about), PictureStore("views", about))


@dataclass
class _Encoder:
    """Decodes and encodes chunks. Each process that it is sent to loads the backbone once."""

    backbone: FrozenBackbone
    device: torch.device | None = None

    def __call__(
        self, task: tuple[str, str, Chunk], hardware: Hardware
    ) -> tuple[str, list[bytes], np.ndarray, np.ndarray]:
        """From a split, a precision and a chunk: the split, the keys, their features, and their views side by side."""
        split, wanted, chunk = task
        dtype = torch.float64 if wanted == "fp64" else torch.float32
        device = self.device or self._load(hardware, dtype)
        precision = precision_on(wanted, device)
        side = self.backbone.input_size or chunk.framing.size
        parts = []
        pixels = torch.from_numpy(np.require(chunk.pixels(hardware.threads), requirements="W"))
        for batch in pixels.to(device).split(max(BATCH_VALUES[device.type] // 3 // side**2, 2)):
            with torch.autocast(device.type, torch.bfloat16, precision == "bf16"):
                features, views = self.backbone.encode(as_float(batch, dtype))
            parts.append((features, torch.cat([features[:, :0], *views.values()], dim=1)))
        all_features, all_views = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
        if not np.isfinite(all_features).all():
            raise RunError("The backbone's features are not finite. Try --set train.precision=fp32.")
        return split, chunk.keys, all_features, all_views

    def _load(self, hardware: Hardware, dtype: torch.dtype) -> torch.device:
        if hardware.threads:
            torch.set_num_threads(hardware.threads)
        self.device, given = choose_device(hardware.device), self.backbone
        if not math.isclose(magnitude(given.encoder), given.facts["weights"]["magnitude"], rel_tol=1e-6):
            raise RunError(f"A node has other weights for {given.name}. Clear Hugging Face's cache on all nodes.")
        self.backbone = FrozenBackbone(given.name, given.shape, given.input_size)
        self.backbone.encoder = copy.deepcopy(given.encoder)
        self.backbone.encoder.to(self.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self.device


def _encode_new(dataset: Dataset, backbone: FrozenBackbone, targets: dict[str, _Target], pool: Pool) -> None:
    """`targets` has each split's."""
    new: dict[tuple[str, bytes], tuple[str, int]] = {}
    for split, target in targets.items():
        for row, key in enumerate(dataset.keys(split)):
            if key not in target.inputs or key not in target.views:
                new.setdefault((target.precision, key), (split, row))
    side = backbone.input_size or dataset.image_size
    # On a CPU, a quarter of the usual rows: the other cores wait while the last chunk is encoded.
    size = rows_in_a_chunk(2 * max(side, dataset.image_size) if pool.device == "cpu" else dataset.image_size)
    # A split at a time, so that no test image shares a batch with a training image.
    tasks = (
        (split, target.precision, chunk)
        for split, target in targets.items()
        for chunk in dataset.chunks(split, [row for place, row in new.values() if place == split], size, pool)
    )
    meter = Meter("Encoding images", len(new))
    seconds = len(new) * side**2 * SECONDS_FOR_A_PIXEL
    for split, done, inputs, views in pool.map(_Encoder(backbone), tasks, seconds, network=True):
        targets[split].inputs.add(done, inputs)
        targets[split].views.add(done, views)
        meter.add(len(done))
