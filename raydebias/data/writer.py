"""Writes a prepared dataset's folder."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raydebias.data.dataset import INFO, INVENTORY, SPLIT_TABLE, SPLITS, Dataset, allocate
from raydebias.data.pictures import Framing, Picture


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

    def add_checked(self, split: str, checked: np.ndarray) -> None:
        if checked.any():
            np.save(self.folder / f"{split}-checked.npy", checked)

    def _add_labels(self, split: str, labels: np.ndarray, bias: np.ndarray | None) -> None:
        np.save(self.folder / f"{split}-labels.npy", labels.astype(np.int64))
        if bias is not None and (bias >= 0).any():
            np.save(self.folder / f"{split}-bias.npy", bias.astype(np.int64))

    def add_inventory(self, inventory: dict[str, Any]) -> None:
        (self.folder / INVENTORY).write_text(json.dumps(inventory), encoding="utf-8")

    def add_split_table(self, lines: list[tuple[str, str, str, str]]) -> None:
        (self.folder / SPLIT_TABLE).write_text(json.dumps(lines), encoding="utf-8")

    def finish(
        self,
        classes: list[str],
        bias_values: list[str],
        usual_bias: list[int],
        metrics: tuple[str, ...] = ("test_accuracy",),
        framing: Framing | None = None,
        by_pixels: Callable[[], Iterator[Picture]] | None = None,
    ) -> None:
        """`framing` is for a user's pictures. Given them as `by_pixels`, the fingerprint is that of format 1."""
        side = framing.size if framing else np.load(self.folder / "train-inputs.npy", mmap_mode="r").shape[-1]
        info = {
            "classes": classes,
            "bias_values": bias_values,
            "usual_bias": usual_bias,
            "sizes": {split: len(np.load(self.folder / f"{split}-labels.npy", mmap_mode="r")) for split in SPLITS},
            "shape": (3, side, side),
            "metrics": metrics,
        } | (framing.record if framing else {})
        (self.folder / INFO).write_text(json.dumps(info), encoding="utf-8")
        fingerprint = hashlib.sha256(json.dumps([classes, bias_values]).encode())
        for path in sorted(self.folder.glob("*.npy")):
            split, column = path.stem.split("-")
            if by_pixels and column == "keys":
                fingerprint.update(_pixels_digest(Dataset(self.folder, by_pixels), split))
            elif column != "positions" and not (by_pixels and column == "units"):
                with path.open("rb") as file:
                    fingerprint.update(hashlib.file_digest(file, "sha256").digest())
        if framing and not by_pixels:
            fingerprint.update(" ".join(map(str, framing.key)).encode())
        info["fingerprint"] = fingerprint.hexdigest()[:20]
        (self.folder / INFO).write_text(json.dumps(info), encoding="utf-8")


def _pixels_digest(dataset: Dataset, split: str) -> bytes:
    """Of the .npy file that would hold the split's pixels."""
    count = dataset.info["sizes"][split]
    about = {"descr": "|u1", "fortran_order": False, "shape": (count, *dataset.info["shape"])}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), about)
    digest = hashlib.sha256(header.getvalue())
    for chunk in dataset.chunks(split, range(count)):
        digest.update(chunk.pixels().data)
    return digest.digest()
