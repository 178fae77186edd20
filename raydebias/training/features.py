"""A dataset as a frozen backbone sees it. Each picture is encoded once, whichever dataset lists it."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch

from raydebias.data import sources
from raydebias.data.batches import as_float
from raydebias.data.dataset import INFO, SPLITS, Dataset, allocate
from raydebias.data.picture_store import PictureStore
from raydebias.errors import RunError
from raydebias.models.frozen import DEPTHS, FrozenBackbone
from raydebias.progress import Meter
from raydebias.store import cache

# Input values in one batch: on a CPU, few enough that a layer's activations stay in its cache.
BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}
# Encoded pictures are stored this many at a time, and an interruption loses no more.
SHARD_ROWS = 512


def encoded(
    dataset: Dataset, backbone: FrozenBackbone, precision: str, device: torch.device, splits: tuple[str, ...] = SPLITS
) -> Dataset:
    """The dataset with features as the inputs of `splits`. `precision` is not auto."""
    about = (backbone.digest, backbone.input_shape, dataset.image_size, DEPTHS, precision, device.type)

    def build(folder: Path) -> None:
        encoder = _Encoder(backbone, precision, device)
        features, views = encoder.encode(np.zeros((1, *dataset.info["shape"]), np.uint8))
        stores = {"inputs": PictureStore("features", about), "views": PictureStore("views", about)}
        keys = {split: dataset.keys(split) for split in splits}
        _encode_new(dataset, keys, encoder, stores["inputs"], stores["views"])
        for path in dataset.folder.iterdir():
            if not path.name.endswith("-inputs.npy"):
                shutil.copyfile(path, folder / path.name)
        for split in splits:
            for part, example in (("inputs", features), ("views", views)):
                shape = (len(keys[split]), example.shape[1])
                stores[part].get(keys[split], allocate(folder / f"{split}-{part}.npy", shape, np.float32))
        info = dataset.info | {"backbone": backbone.card, "features": cache.digest(about), "views": encoder.widths}
        (folder / INFO).write_text(json.dumps(info), encoding="utf-8")

    return sources.stored(cache.digest(dataset.folder.name, about, splits, backbone.card), build)


class _Encoder:
    def __init__(self, backbone: FrozenBackbone, precision: str, device: torch.device) -> None:
        self.dtype = torch.float64 if precision == "fp64" else torch.float32
        self.bf16 = precision == "bf16"
        self.device = device
        self.backbone = copy.deepcopy(backbone)
        self.backbone.encoder.to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batch_size = max(BATCH_VALUES[device.type] // int(np.prod(backbone.input_shape)), 2)
        self.widths: dict[str, int] = {}

    def encode(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features, and the views side by side."""
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            features, views = self.backbone.encode(as_float(torch.from_numpy(pixels).to(self.device), self.dtype))
        if not features.isfinite().all():
            raise RunError("The backbone's features are not finite. Try --set train.precision=fp32.")
        self.widths = {name: view.shape[1] for name, view in views.items()}
        return features.cpu().numpy(), torch.cat([features[:, :0], *views.values()], dim=1).cpu().numpy()


def _encode_new(
    dataset: Dataset, keys: dict[str, list[bytes]], encoder: _Encoder, features: PictureStore, views: PictureStore
) -> None:
    new: dict[bytes, tuple[str, int]] = {}
    for split, listed in keys.items():
        for row, key in enumerate(listed):
            if key not in features or key not in views:
                new.setdefault(key, (split, row))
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
