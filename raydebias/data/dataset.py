"""A prepared dataset: a table of rows, and inputs that every process on a machine maps and none copies.

A generated benchmark's folder holds its pixels. A user's data holds keys into the picture store instead.
"""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.data.picture_store import content_key, pixel_store
from raydebias.store import cache

INFO = "dataset.json"
FINDINGS = "findings.json"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Split:
    inputs: Tensor  # uint8 images (N, 3, H, W), or a frozen backbone's features (N, D)
    labels: Tensor
    bias: Tensor | None  # -1 where a row's value is unknown

    def __len__(self) -> int:
        return len(self.labels)


def map_array(path: Path) -> Tensor:
    # Read-only, since the system refuses a writable mapping that is larger than its memory.
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(np.load(path, mmap_mode="r"))


@dataclass(frozen=True)
class Dataset:
    folder: Path

    @cached_property
    def info(self) -> dict[str, Any]:
        return json.loads((self.folder / INFO).read_bytes())

    @property
    def classes(self) -> list[str]:
        return self.info["classes"]

    @property
    def fingerprint(self) -> str:
        return self.info["fingerprint"]

    @property
    def image_size(self) -> int:
        return self.info["shape"][-1]

    @cached_property
    def findings(self) -> dict[str, Any]:
        """File names, duplicates and unreadable files. A generated benchmark has none."""
        path = self.folder / FINDINGS
        return json.loads(path.read_bytes()) if path.exists() else {}

    def has_bias(self, split: str) -> bool:
        return self._path(split, "bias").exists()

    def inputs(self, split: str) -> Tensor:
        return map_array(self._inputs(split))

    def labels(self, split: str) -> Tensor:
        return torch.from_numpy(np.load(self._path(split, "labels")))

    def bias(self, split: str) -> Tensor | None:
        return torch.from_numpy(np.load(self._path(split, "bias"))) if self.has_bias(split) else None

    def checked(self, split: str) -> Tensor:
        """Which labels a person has looked at."""
        path = self._path(split, "checked")
        return torch.from_numpy(np.load(path) if path.exists() else np.zeros(self.info["sizes"][split], bool))

    def units(self, split: str) -> np.ndarray:
        """A number for each row. Copies of a picture, and images with one id, share theirs in all splits."""
        if (path := self._path(split, "units")).exists():
            return np.load(path)
        return np.arange(self.info["sizes"][split]) * len(SPLITS) + SPLITS.index(split)

    def keys(self, split: str) -> list[bytes]:
        """What names each row's picture in a store."""
        if (path := self._path(split, "keys")).exists():
            return np.load(path).tolist()
        return [content_key(image) for image in np.load(self._path(split, "inputs"), mmap_mode="r")]

    def pixel_reader(self, split: str) -> Callable[[list[int]], np.ndarray]:
        """Reads some rows' pixels without gathering the whole split."""
        if not self._path(split, "keys").exists():
            return np.load(self._path(split, "inputs"), mmap_mode="r").__getitem__
        store, keys = pixel_store(self.image_size), self.keys(split)
        return lambda rows: store.get([keys[row] for row in rows])

    def views(self, split: str) -> Tensor:
        """Beside a frozen backbone's features: what its earlier layers saw, in columns of `info["views"]`."""
        return map_array(self._path(split, "views"))

    def files(self) -> dict[str, Path]:
        """All that another machine needs, by the name that it has there."""
        inputs = {f"{split}-inputs.npy": self._inputs(split) for split in SPLITS}
        return {path.name: path for path in self.folder.iterdir()} | inputs

    def is_whole(self) -> bool:
        """False where a file was cut short, or part of the cache was deleted."""
        if not all(map(_maps, [*self.folder.glob("*.npy"), *(self._path(split, "labels") for split in SPLITS)])):
            return False
        try:
            store, _ = pixel_store(self.image_size), self.findings
            stored = (split for split in SPLITS if not self._path(split, "inputs").exists())
            return all(key in store for split in stored for key in self.keys(split))
        except (OSError, ValueError, EOFError):
            return False

    @cached_property
    def train(self) -> Split:
        return self._open("train")

    @cached_property
    def val(self) -> Split:
        return self._open("val")

    def unseal_test(self) -> Split:
        """For final runs only. Nothing that steers a search may call this."""
        return self._open("test")

    def conflicting(self, labels: Tensor, bias: Tensor) -> Tensor:
        """Which images have a bias value other than their class's usual one."""
        usual = torch.tensor(self.info["usual_bias"], device=bias.device)[labels]
        return (bias >= 0) & (usual >= 0) & (bias != usual)

    def _open(self, split: str) -> Split:
        return Split(self.inputs(split), self.labels(split), self.bias(split))

    def _path(self, split: str, part: str) -> Path:
        return self.folder / f"{split}-{part}.npy"

    def _inputs(self, split: str) -> Path:
        """A user's pixels are gathered only for a network that trains on them, and anew only for other pictures."""
        if (path := self._path(split, "inputs")).exists():
            return path
        keys, size = self.keys(split), self.image_size
        key = cache.digest(content_key(b"".join(keys)).decode(), size)
        gathered = cache.cache_root() / "pixels" / key / "pixels.npy"
        if gathered.parent.is_dir() and not _maps(gathered):
            shutil.rmtree(gathered.parent, ignore_errors=True)
        return cache.entry("pixels", key, lambda folder: _gather(keys, size, folder / "pixels.npy")) / "pixels.npy"


def _maps(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _gather(keys: list[bytes], size: int, path: Path) -> None:
    pixel_store(size).get(keys, allocate(path, (len(keys), 3, size, size), np.uint8))


def allocate(path: Path, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        # Writing a sparse mapping on a full disk kills the process; this raises an OSError instead.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


@dataclass(frozen=True)
class DatasetWriter:
    folder: Path

    def add_split(self, split: str, labels: np.ndarray, bias: np.ndarray | None, size: int) -> np.ndarray:
        """Store a split's labels, and return the mapped array for its square images."""
        self._add_labels(split, labels, bias)
        return allocate(self.folder / f"{split}-inputs.npy", (len(labels), 3, size, size), np.uint8)

    def add_rows(self, split: str, keys: np.ndarray, labels: np.ndarray, bias: np.ndarray, units: np.ndarray) -> None:
        """Store a split whose pictures are in the picture store."""
        self._add_labels(split, labels, bias)
        np.save(self.folder / f"{split}-keys.npy", keys)
        np.save(self.folder / f"{split}-units.npy", units.astype(np.int64))

    def add_checked(self, split: str, checked: np.ndarray) -> None:
        if checked.any():
            np.save(self.folder / f"{split}-checked.npy", checked)

    def _add_labels(self, split: str, labels: np.ndarray, bias: np.ndarray | None) -> None:
        np.save(self.folder / f"{split}-labels.npy", labels.astype(np.int64))
        if bias is not None and (bias >= 0).any():
            np.save(self.folder / f"{split}-bias.npy", bias.astype(np.int64))

    def add_findings(self, findings: dict[str, Any]) -> None:
        (self.folder / FINDINGS).write_text(json.dumps(findings), encoding="utf-8")

    def finish(
        self,
        classes: list[str],
        bias_values: list[str],
        usual_bias: list[int],
        metrics: tuple[str, ...] = ("test_accuracy",),
        size: int | None = None,
        by_pixels: bool = False,
    ) -> None:
        """`size` is for stored pictures. `by_pixels` gives them the fingerprint that format 1 recorded."""
        fingerprint = hashlib.sha256(json.dumps([classes, bias_values]).encode())
        for path in sorted(self.folder.glob("*.npy")):
            if by_pixels and path.stem.endswith("keys"):
                assert size is not None
                with tempfile.NamedTemporaryFile(dir=self.folder) as scratch:
                    _gather(np.load(path).tolist(), size, Path(scratch.name))
                    fingerprint.update(_file_digest(Path(scratch.name)))
            elif not (by_pixels and path.stem.endswith("units")):
                fingerprint.update(_file_digest(path))
        if size and not by_pixels:
            fingerprint.update(str(size).encode())
        side = size or np.load(self.folder / "train-inputs.npy", mmap_mode="r").shape[-1]
        info = {
            "fingerprint": fingerprint.hexdigest()[:20],
            "classes": classes,
            "bias_values": bias_values,
            "usual_bias": usual_bias,
            "sizes": {split: len(np.load(self.folder / f"{split}-labels.npy", mmap_mode="r")) for split in SPLITS},
            "shape": (3, side, side),
            "metrics": metrics,
        }
        (self.folder / INFO).write_text(json.dumps(info), encoding="utf-8")


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
