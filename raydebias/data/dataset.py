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
from raydebias.data.picture_store import DECODING_VERSION, content_key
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
        bias = None
        if self.bias is not None and (self.bias[rows] >= 0).any():
            bias = self.bias[rows]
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

    def target(self, split: str) -> Tensor:
        """Which images are from where the model will be used."""
        return torch.from_numpy(self._column(split, "target", lambda part, size: np.zeros(size, bool)))

    def units(self, split: str) -> np.ndarray:
        """A number for each row. Copies of a picture, and images with one id, share theirs in all splits."""
        return self._column(split, "units", lambda part, size: np.arange(size) * len(SPLITS) + SPLITS.index(part))

    def keys(self, split: str) -> list[bytes]:
        """What names each row's picture in a store."""

        def of_pixels(part: str, size: int) -> list[bytes]:
            return list(map(content_key, self.inputs(part).numpy()))

        return self._column(split, "keys", of_pixels).tolist()

    def names(self, split: str) -> list[str]:
        """Each image's, for users."""
        names = []
        for part in _parts(split):
            if self.inventory:
                names += self.inventory["names"][part]
            else:
                names += [f"{part} image {row}" for row in range(self.info["sizes"][part])]
        return names

    def views(self, split: str) -> Tensor:
        """Of the pooled or test rows: what a frozen backbone's earlier layers saw, in columns of `info["views"]`."""
        return map_array(self._path(split, "views"))

    def chunks(
        self, split: str, rows: Sequence[int], size: int | None = None, pool: Pool | None = None, zoom: int = 1
    ) -> Iterator[Chunk]:
        """Some rising rows' pictures: as pixels where those are kept, and else from the user's files.

        A `zoom` multiplies their side, and so needs the files.
        """
        if not rows:
            return
        framing = self.framing
        size = size or rows_in_a_chunk(self.image_size)
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        if not self.inventory:
            for part in parts:
                pixels = self.inputs(split)[part].numpy()
                yield Chunk(list(map(content_key, pixels)), pixels, framing)
            return
        keys = self._column(split, "keys")
        store = pixel_store(framing)
        if zoom == 1 and all(key in store for key in keys[rows].tolist()):
            for part in parts:
                listed = keys[part].tolist()
                yield Chunk(listed, store.get(listed), framing)
            return
        if self.pictures is None:
            raise FileNotFoundError(f"Part of the cache is gone: {store.folder}")
        positions = self._column(split, "positions")[rows]
        is_wanted = np.bincount(positions).tolist()
        pictures = itertools.compress(self.pictures(), is_wanted)
        facts = fact_store(framing)
        waiting = iter(keys[rows].tolist())
        for files in cut(pictures, size, as_bytes=bool(pool and not pool.one_machine)):
            listed = list(itertools.islice(waiting, len(files)))
            yield Chunk(listed, files, framing, facts.get(listed)["pixels"].tolist(), zoom)

    def pixels(self, split: str, rows: Sequence[int]) -> dict[int, np.ndarray]:
        """A few rows' pixels, by row."""
        rising = sorted(set(map(int, rows)))
        if split == POOLED:
            first = self.info["sizes"]["train"]
            val = self.pixels("val", [row - first for row in rising if row >= first])
            train = self.pixels("train", [row for row in rising if row < first])
            return train | {first + row: image for row, image in val.items()}
        images = itertools.chain.from_iterable(chunk.pixels() for chunk in self.chunks(split, rising))
        return dict(zip(rising, images, strict=True))

    def gather(self, split: str, pool: Pool | None = None) -> Path:
        """One file of the pooled or test inputs. A user's pixels get it only for a network that trains on them."""
        own_file = self._path(split, "inputs")
        if own_file.exists():
            return own_file
        if self._path("test", "keys").exists():
            rows_name = content_key(b"".join(self.keys(split))).decode()
        else:
            rows_name = self.fingerprint
        key = cache.digest(rows_name, *self.framing.key, DECODING_VERSION)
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
        new = {}
        for part in _parts(split):
            new[part] = [row for row, key in enumerate(self.keys(part)) if key not in store]
        chunks = itertools.chain.from_iterable(self.chunks(part, rows, pool=pool) for part, rows in new.items())
        store_pixels(chunks, sum(map(len, new.values())), store, pool)
        store.get(self.keys(split), pixels)

    def files(self) -> dict[str, Path]:
        """All that another machine needs, by the name that it has there."""
        inputs = {}
        if self.inventory:
            inputs = {f"{split}-inputs.npy": self.gather(split) for split in (POOLED, "test")}
        return {path.name: path for path in self.folder.iterdir()} | inputs

    def is_whole(self) -> bool:
        """False where a file was cut short, or part of the cache was deleted."""
        arrays = list(self.folder.glob("*.npy"))
        arrays += [self._path(split, "labels") for split in SPLITS]
        if not all(map(_maps, arrays)):
            return False
        try:
            facts = fact_store(self.framing)
            signatures = signature_store(self.framing)
            if not self.inventory:
                return True
            keys = self.keys(POOLED) + self.keys("test")
            return all(key in facts and key in signatures for key in keys)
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

    def true_conflicts(self, labels: Tensor, bias: Tensor) -> Tensor:
        """Which images have a bias value other than their class's usual one."""
        usual = torch.tensor(self.info["usual_bias"], device=bias.device)[labels]
        return (bias >= 0) & (usual >= 0) & (bias != usual)

    def _open(self, split: str) -> Split:
        return Split(self.inputs(split), self.labels(split), self.bias(split))

    def _path(self, split: str, part: str) -> Path:
        return self.folder / f"{split}-{part}.npy"

    def _column(self, split: str, name: str, default: Callable[[str, int], Any] | None = None) -> np.ndarray:
        columns = []
        for part in _parts(split):
            path = self._path(part, name)
            if default and not path.exists():
                columns.append(default(part, self.info["sizes"][part]))
            else:
                columns.append(np.load(path))
        return np.concatenate(columns)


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
