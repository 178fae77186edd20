"""A prepared dataset: a folder of arrays that every process on a machine maps, and none copies."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    # Copy-on-write because torch wants a writable array; nothing writes, so the pages stay shared.
    return torch.from_numpy(np.load(path, mmap_mode="c"))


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
        return (self.folder / f"{split}-bias.npy").exists()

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
        bias = map_array(self.folder / f"{split}-bias.npy") if self.has_bias(split) else None
        inputs, labels = (map_array(self.folder / f"{split}-{part}.npy") for part in ("inputs", "labels"))
        return Split(inputs, labels, bias)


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
        np.save(self.folder / f"{split}-labels.npy", labels.astype(np.int64))
        if bias is not None and (bias >= 0).any():
            np.save(self.folder / f"{split}-bias.npy", bias.astype(np.int64))
        return allocate(self.folder / f"{split}-inputs.npy", (len(labels), 3, size, size), np.uint8)

    def add_findings(self, findings: dict[str, Any]) -> None:
        (self.folder / FINDINGS).write_text(json.dumps(findings), encoding="utf-8")

    def finish(
        self,
        classes: list[str],
        bias_values: list[str],
        usual_bias: list[int],
        metrics: tuple[str, ...] = ("test_accuracy",),
    ) -> None:
        fingerprint = hashlib.sha256(json.dumps([classes, bias_values]).encode())
        for path in sorted(self.folder.glob("*.npy")):
            with path.open("rb") as file:
                fingerprint.update(hashlib.file_digest(file, "sha256").digest())
        shapes = {split: np.load(self.folder / f"{split}-inputs.npy", mmap_mode="r").shape for split in SPLITS}
        info = {
            "fingerprint": fingerprint.hexdigest()[:20],
            "classes": classes,
            "bias_values": bias_values,
            "usual_bias": usual_bias,
            "sizes": {split: shape[0] for split, shape in shapes.items()},
            "shape": shapes["train"][1:],
            "metrics": metrics,
        }
        (self.folder / INFO).write_text(json.dumps(info), encoding="utf-8")
