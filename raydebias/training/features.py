"""A dataset as a frozen backbone sees it. Each picture is encoded once, whichever dataset lists it."""

import contextlib
import copy
import json
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from raydebias.config.sections import ModelSpec
from raydebias.data import sources
from raydebias.data.batches import as_float
from raydebias.data.dataset import INFO, SPLITS, Dataset, allocate
from raydebias.data.picture_store import PictureStore
from raydebias.data.pictures import file_stamp
from raydebias.errors import RunError
from raydebias.models.frozen import DEPTHS, FrozenBackbone
from raydebias.progress import Meter
from raydebias.store import cache

# Input values in one batch: on a CPU, few enough that a layer's activations stay in its cache.
BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}
# Encoded pictures are stored this many at a time, and an interruption loses no more.
SHARD_ROWS = 512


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


def encoded(dataset: Dataset, backbone: FrozenBackbone, precision: str, device: torch.device) -> Dataset:
    """The dataset with features as its inputs. `precision` is not auto."""
    facts, side = backbone.facts, backbone.input_size or dataset.image_size
    about = (facts["weights"]["digest"], (3, side, side), dataset.image_size, DEPTHS, precision, device.type)

    def build(folder: Path) -> None:
        stores = {"inputs": PictureStore("features", about), "views": PictureStore("views", about)}
        keys = {split: dataset.keys(split) for split in SPLITS}
        _encode_new(dataset, keys, lambda: _Encoder(backbone, precision, device), *stores.values())
        for path in dataset.folder.iterdir():
            if not path.name.endswith("-inputs.npy"):
                shutil.copyfile(path, folder / path.name)
        for split in SPLITS:
            for part, width in (("inputs", facts["features"]), ("views", sum(facts["views"].values()))):
                array = allocate(folder / f"{split}-{part}.npy", (len(keys[split]), width), np.float32)
                stores[part].get(keys[split], array)
        info = dataset.info | {"backbone": facts["weights"], "features": cache.digest(about), "views": facts["views"]}
        (folder / INFO).write_text(json.dumps(info), encoding="utf-8")

    return sources.stored(cache.digest(dataset.folder.name, about), build)


class _Encoder:
    def __init__(self, backbone: FrozenBackbone, precision: str, device: torch.device) -> None:
        self.dtype = torch.float64 if precision == "fp64" else torch.float32
        self.bf16 = precision == "bf16"
        self.device = device
        self.backbone = copy.copy(backbone)
        self.backbone.encoder = copy.deepcopy(backbone.encoder)
        self.backbone.encoder.to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batch_size = max(BATCH_VALUES[device.type] // 3 // (backbone.input_size or backbone.shape[-1]) ** 2, 2)

    def encode(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features, and the views side by side."""
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            features, views = self.backbone.encode(as_float(torch.from_numpy(pixels).to(self.device), self.dtype))
        if not features.isfinite().all():
            raise RunError("The backbone's features are not finite. Try --set train.precision=fp32.")
        return features.cpu().numpy(), torch.cat([features[:, :0], *views.values()], dim=1).cpu().numpy()


def _encode_new(
    dataset: Dataset,
    keys: dict[str, list[bytes]],
    load: Callable[[], _Encoder],
    features: PictureStore,
    views: PictureStore,
) -> None:
    new: dict[bytes, tuple[str, int]] = {}
    for split, listed in keys.items():
        for row, key in enumerate(listed):
            if key not in features or key not in views:
                new.setdefault(key, (split, row))
    if not new:
        return
    encoder = load()
    meter = Meter("Encoding images", len(new))
    # A split at a time, so that no test image shares a batch with a training image.
    for split, listed in keys.items():
        read, rows = dataset.pixel_reader(split), [row for place, row in new.values() if place == split]
        for start in range(0, len(rows), SHARD_ROWS):
            shard, parts = rows[start : start + SHARD_ROWS], []
            for first in range(0, len(shard), encoder.batch_size):
                parts.append(encoder.encode(read(batch := shard[first : first + encoder.batch_size])))
                meter.add(len(batch))
            for store, arrays in zip((features, views), zip(*parts, strict=True), strict=True):
                store.add([listed[row] for row in shard], np.concatenate(arrays))
