"""Writes a prepared dataset's folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raydebias.data.dataset import INFO, INVENTORY, ROW_TABLE, SPLIT_TABLE, SPLITS, allocate
from raydebias.data.pictures import Framing
from raydebias.store import layout


@dataclass(frozen=True)
class DatasetWriter:
    folder: Path

    def add_split(self, split: str, labels: np.ndarray, bias: np.ndarray | None, size: int) -> np.ndarray:
        """Store a split's labels, and return the mapped array for its square images."""
        self._add_labels(split, labels, bias)
        return allocate(self.folder / f"{split}-inputs.npy", (len(labels), 3, size, size), np.uint8)

    def add_rows(self, split: str, labels: np.ndarray, bias: np.ndarray, **columns: np.ndarray) -> None:
        """Store a split of a user's pictures, with their `keys`, `units` and `positions` in the listing."""
        self._add_labels(split, labels, bias)
        for name, column in columns.items():
            np.save(self.folder / f"{split}-{name}.npy", column)

    def add_units(self, split: str, units: np.ndarray) -> None:
        np.save(self.folder / f"{split}-units.npy", units.astype(np.int64))

    def add_flags(self, split: str, name: str, flags: np.ndarray) -> None:
        if flags.any():
            np.save(self.folder / f"{split}-{name}.npy", flags)

    def _add_labels(self, split: str, labels: np.ndarray, bias: np.ndarray | None) -> None:
        np.save(self.folder / f"{split}-labels.npy", labels.astype(np.int64))
        if bias is not None and (bias >= 0).any():
            np.save(self.folder / f"{split}-bias.npy", bias.astype(np.int64))

    def add_inventory(self, inventory: dict[str, Any]) -> None:
        (self.folder / INVENTORY).write_text(json.dumps(inventory), encoding="utf-8")

    def add_split_table(self, lines: list[tuple[str, str, str, str]]) -> None:
        (self.folder / SPLIT_TABLE).write_text(json.dumps(lines), encoding="utf-8")

    def add_row_table(self, table: dict[str, Any]) -> None:
        np.savez_compressed(self.folder / ROW_TABLE, format=layout.STUDY_FORMAT, **table)

    def finish(
        self,
        classes: list[str],
        bias_values: list[str],
        usual_bias: list[int],
        metrics: tuple[str, ...] = ("test_accuracy",),
        framing: Framing | None = None,
        fingerprint: str | None = None,
    ) -> None:
        """`framing` is for a user's pictures. Data that a search stored keeps the `fingerprint` that it has there."""
        side = framing.size if framing else np.load(self.folder / "train-inputs.npy", mmap_mode="r").shape[-1]
        info = {
            "classes": classes,
            "bias_values": bias_values,
            "usual_bias": usual_bias,
            "sizes": {split: len(np.load(self.folder / f"{split}-labels.npy", mmap_mode="r")) for split in SPLITS},
            "shape": (3, side, side),
            "metrics": metrics,
            **(framing or Framing(side)).record,
            "fingerprint": fingerprint or self._fingerprint(classes, bias_values, framing),
        }
        target = self.folder / "train-target.npy"
        if target.exists():
            info["target_images"] = int(np.load(target).sum())
        (self.folder / INFO).write_text(json.dumps(info), encoding="utf-8")

    def _fingerprint(self, classes: list[str], bias_values: list[str], framing: Framing | None) -> str:
        fingerprint = hashlib.sha256(json.dumps([classes, bias_values]).encode())
        for path in sorted(self.folder.glob("*.npy")):
            if not path.stem.endswith("-positions"):
                with path.open("rb") as file:
                    fingerprint.update(hashlib.file_digest(file, "sha256").digest())
        if framing:
            fingerprint.update(" ".join(map(str, framing.key)).encode())
        return fingerprint.hexdigest()[:20]
