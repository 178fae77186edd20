"""A prepared dataset: a table of rows, and inputs that every process on a machine maps and none copies.

A generated benchmark's folder holds its pixels. A user's data holds each picture's key and place in its listing.
"""

import itertools
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.data.chunks import Chunk, cut, rows_in_a_chunk
from raydebias.data.decoding import fact_store, pixel_store, signature_store, store_pixels
from raydebias.data.picture_store import content_key
from raydebias.data.pictures import Framing, Picture
from raydebias.pool import Pool
from raydebias.store import cache

INFO = "dataset.json"
INVENTORY = "inventory.json"
SPLIT_TABLE = "splits.json"
ROW_TABLE = "rows.npz"
SPLITS = ("train", "val", "test")
LEFT_OUT = "left out"  # As a split's name: listed, and in no split.
# As a split's name: the training rows followed by the validation rows.
POOLED = "pooled"
POOLED_SPLITS = ("train", "val")


@dataclass(frozen=True)
class Split:
    inputs: Tensor  # uint8 images (N, 3, H, W), or a frozen backbone's features (N, D)
    labels: Tensor
    bias: Tensor | None  # -1 where a row's value is unknown
    positions: Tensor | None = None  # Its rows in `inputs`, where it has only some of them.

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, mask: Tensor) -> "Split":
        """Some of the rows. Their inputs are not copied."""
        rows = mask.nonzero().squeeze(1)
        bias = None if self.bias is None or (self.bias[rows] < 0).all() else self.bias[rows]
        return replace(self, labels=self.labels[rows], bias=bias, positions=self.locate(rows))

    def locate(self, rows: Tensor) -> Tensor:
        """Some rows' positions in `inputs`."""
        rows = rows.to(self.inputs.device)
        return rows if self.positions is None else self.positions[rows]

    def take(self, rows: Tensor) -> Tensor:
        return self.inputs[self.locate(rows)]

    def chunks(self, size: int) -> Iterator[Tensor]:
        if self.positions is None:
            return iter(self.inputs.split(size))
        return (self.inputs.index_select(0, part) for part in self.positions.split(size))


def map_array(path: Path) -> Tensor:
    # Read-only, since the system refuses a writable mapping that is larger than its memory.
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(np.load(path, mmap_mode="r"))


@dataclass(frozen=True)
class Dataset:
    folder: Path
    pictures: Callable[[], Iterator[Picture]] | None = field(default=None, compare=False)  # The listing's.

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

    @property
    def framing(self) -> Framing:
        return Framing.from_record(self.info)

    @cached_property
    def inventory(self) -> dict[str, Any]:
        """File names, duplicates and unreadable files. A generated benchmark has none."""
        path = self.folder / INVENTORY
        return json.loads(path.read_bytes()) if path.exists() else {}

    def has_bias(self, split: str) -> bool:
        return any(self._path(part, "bias").exists() for part in _parts(split))

    def inputs(self, split: str) -> Tensor:
        if split in POOLED_SPLITS and not self._path(split, "inputs").exists():
            train, val = self.inputs(POOLED).tensor_split([self.info["sizes"]["train"]])
            return train if split == "train" else val
        return map_array(self.gather(split))

    def labels(self, split: str) -> Tensor:
        return torch.from_numpy(self._column(split, "labels"))

    def bias(self, split: str) -> Tensor | None:
        return self.bias_or_unknown(split) if self.has_bias(split) else None

    def bias_or_unknown(self, split: str) -> Tensor:
        return torch.from_numpy(self._column(split, "bias", lambda part, size: np.full(size, -1)))

    def checked(self, split: str) -> Tensor:
        """Which labels a person has looked at."""
        return torch.from_numpy(self._column(split, "checked", lambda part, size: np.zeros(size, bool)))

    def units(self, split: str) -> np.ndarray:
        """A number for each row. Copies of a picture, and images with one id, share theirs in all splits."""
        return self._column(split, "units", lambda part, size: np.arange(size) * len(SPLITS) + SPLITS.index(part))

    def keys(self, split: str) -> list[bytes]:
        """What names each row's picture in a store."""
        return self._column(split, "keys", lambda part, size: [*map(content_key, self.inputs(part).numpy())]).tolist()

    def views(self, split: str) -> Tensor:
        """Of the pooled or test rows: what a frozen backbone's earlier layers saw, in columns of `info["views"]`."""
        return map_array(self._path(split, "views"))

    def chunks(
        self, split: str, rows: Sequence[int], size: int | None = None, pool: Pool | None = None
    ) -> Iterator[Chunk]:
        """Some rising rows' pictures: as pixels where those are kept, and else from the user's files."""
        if not rows:
            return
        framing, size = self.framing, size or rows_in_a_chunk(self.image_size)
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        if not self.inventory:
            for pixels in (self.inputs(split)[part].numpy() for part in parts):
                yield Chunk([*map(content_key, pixels)], pixels, framing)
            return
        keys, store = self._column(split, "keys"), pixel_store(framing)
        if all(key in store for key in keys[rows].tolist()):
            yield from (Chunk(listed, store.get(listed), framing) for listed in (keys[part].tolist() for part in parts))
            return
        if self.pictures is None:
            raise FileNotFoundError(f"Part of the cache is gone: {store.folder}")
        positions, facts, waiting = self._column(split, "positions")[rows], fact_store(framing), iter(rows)
        pictures = itertools.compress(self.pictures(), np.bincount(positions).tolist())
        for part in cut(pictures, size, bool(pool and not pool.one_machine)):
            listed = keys[list(itertools.islice(waiting, len(part)))].tolist()
            yield Chunk(listed, part, framing, facts.get(listed)["pixels"].tolist())

    def pixels(self, split: str, rows: Sequence[int]) -> dict[int, np.ndarray]:
        """A few rows' pixels, by row."""
        rising = sorted({*map(int, rows)})
        return dict(
            zip(rising, (image for chunk in self.chunks(split, rising) for image in chunk.pixels()), strict=True)
        )

    def gather(self, split: str, pool: Pool | None = None) -> Path:
        """One file of the pooled or test inputs. A user's pixels get it only for a network that trains on them."""
        if (path := self._path(split, "inputs")).exists():
            return path
        rows = content_key(b"".join(self.keys(split))).decode() if self._path("test", "keys").exists() else None
        key = cache.digest(rows or self.fingerprint, *self.framing.key)
        path = cache.cache_root() / "pixels" / key / "pixels.npy"
        if path.parent.is_dir() and not _maps(path):
            shutil.rmtree(path.parent, ignore_errors=True)
        cache.entry("pixels", key, lambda folder: self._gather(split, folder / path.name, pool or Pool()))
        return path

    def _gather(self, split: str, path: Path, pool: Pool) -> None:
        pixels = allocate(path, (len(self.labels(split)), *self.info["shape"]), np.uint8)
        if not self.inventory:
            np.concatenate([self.inputs(part).numpy() for part in _parts(split)], out=pixels)
            return
        store = pixel_store(self.framing)
        new = {part: [row for row, key in enumerate(self.keys(part)) if key not in store] for part in _parts(split)}
        chunks = (chunk for part, rows in new.items() for chunk in self.chunks(part, rows, pool=pool))
        store_pixels(chunks, sum(map(len, new.values())), store, pool)
        store.get(self.keys(split), pixels)

    def files(self) -> dict[str, Path]:
        """All that another machine needs, by the name that it has there."""
        inputs = {f"{split}-inputs.npy": self.gather(split) for split in (POOLED, "test") if self.inventory}
        return {path.name: path for path in self.folder.iterdir()} | inputs

    def is_whole(self) -> bool:
        """False where a file was cut short, or part of the cache was deleted."""
        if not all(map(_maps, [*self.folder.glob("*.npy"), *(self._path(split, "labels") for split in SPLITS)])):
            return False
        try:
            stores = (fact_store(self.framing), signature_store(self.framing))
            keys = [key for split in SPLITS for key in self.keys(split)] if self.inventory else []
            return all(key in store for store in stores for key in keys)
        except (OSError, ValueError, EOFError):
            return False

    @cached_property
    def train(self) -> Split:
        return self._open("train")

    @cached_property
    def val(self) -> Split:
        return self._open("val")

    @cached_property
    def pooled(self) -> Split:
        return self._open(POOLED)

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

    def _column(self, split: str, name: str, default: Callable[[str, int], Any] | None = None) -> np.ndarray:
        paths = {part: self._path(part, name) for part in _parts(split)}
        return np.concatenate(
            [
                default(part, self.info["sizes"][part]) if default and not path.exists() else np.load(path)
                for part, path in paths.items()
            ]
        )


def _parts(split: str) -> tuple[str, ...]:
    return POOLED_SPLITS if split == POOLED else (split,)


def _maps(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def allocate(path: Path, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        # Writing a sparse mapping on a full disk kills the process; this raises an OSError instead.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array
