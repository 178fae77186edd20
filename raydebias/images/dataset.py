"""Images as a network takes them: columns and inputs in the cache, which every process maps and none copies."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from raydebias.images.decoding.pixels import gather_pixels
from raydebias.images.decoding.store import DECODING_VERSION, allocate, arrays_folder, content_key, stored_arrays
from raydebias.images.table import Images
from raydebias.pool import Pool
from raydebias.store import cache
from raydebias.store.output import DatasetSummary

_COLUMNS = ("labels", "bias", "units", "checked", "target")
LAST_VIEW = "features"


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


class Origin(BaseModel):
    """How some inputs were made from the pictures. A backbone is known by its weights' facts."""

    frozen: dict[str, Any] | None = None  # The backbone whose features they are.
    first_look: dict[str, Any] | None = None  # The one that found the subjects, where they are pictures of those.
    names: dict[str, Any] | None = None  # SigLIP's, where its features stand beside the backbone's.
    pull: float = 0  # Then the L2 penalty on a head's distance from the classes' names.
    views: dict[str, int] = {}  # The widths of what its earlier layers saw.


@dataclass(frozen=True)
class Dataset:
    """The training rows followed by the validation rows, or else the test rows. It holds only names in the cache."""

    table: str
    arrays: str  # What the part of the model that trains takes: pixels, or a frozen backbone's features.
    features: str  # The backbone's own features, where those were computed. Otherwise `arrays` again.

    @classmethod
    def of(cls, images: Images, summary: DatasetSummary, arrays: str, features: str = "") -> "Dataset":
        columns = {name: getattr(images, name) for name in _COLUMNS}
        return cls(_stored_table(columns, summary), arrays, features or arrays)

    def __getstate__(self) -> dict[str, str]:
        return dataclasses.asdict(self)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def of_features(self) -> "Dataset":
        return replace(self, arrays=self.features)

    def with_bias(self, bias: Tensor, summary: DatasetSummary) -> "Dataset":
        columns = {name: self._column(name) for name in _COLUMNS} | {"bias": bias.numpy()}
        return replace(self, table=_stored_table(columns, summary))

    @cached_property
    def summary(self) -> DatasetSummary:
        return DatasetSummary(**json.loads(self._column("summary").item()))

    @cached_property
    def origin(self) -> Origin:
        return Origin.model_validate_json(np.load(arrays_folder(self.arrays) / "origin.npy").item())

    @property
    def classes(self) -> int:
        return len(self.summary.classes)

    @property
    def train_size(self) -> int:
        return self.summary.sizes["train"]

    @cached_property
    def inputs(self) -> Tensor:
        return map_array(arrays_folder(self.arrays) / "inputs.npy")

    @property
    def start(self) -> Tensor | None:
        """The linear head that gives the logits of the classes' names, where a model starts from those."""
        if not self.origin.names:
            return None
        # With each class's column in one piece, a product takes a third of the time.
        return torch.from_numpy(np.asfortranarray(np.load(arrays_folder(self.arrays) / "start.npy")))

    @property
    def pull(self) -> float:
        """The penalty on leaving that head. Labels from the place of use know better than the names."""
        return 0 if self.target.any() else self.origin.pull

    @property
    def views(self) -> dict[str, Tensor]:
        """Of features: summaries of some early blocks, from the pixels on, and then the features themselves."""
        widths = self.origin.views
        early = map_array(arrays_folder(self.arrays) / "views.npy").split(list(widths.values()), dim=1)
        return dict(zip(widths, early, strict=False)) | {LAST_VIEW: self.inputs}

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self._column("labels"))

    @property
    def bias(self) -> Tensor:
        """-1 where a row's value is unknown."""
        return torch.from_numpy(self._column("bias"))

    @property
    def units(self) -> np.ndarray:
        return self._column("units")

    @property
    def checked(self) -> Tensor:
        return torch.from_numpy(self._column("checked"))

    @property
    def target(self) -> Tensor:
        return torch.from_numpy(self._column("target"))

    @property
    def whole(self) -> Split:
        return self._split(slice(None))

    @property
    def train(self) -> Split:
        return self._split(slice(self.train_size))

    @property
    def val(self) -> Split:
        return self._split(slice(self.train_size, None))

    def true_conflicts(self, labels: Tensor, bias: Tensor) -> Tensor:
        """Which images have a bias value other than their class's usual one."""
        usual = torch.tensor(self.summary.usual_bias, device=bias.device)[labels]
        return (bias >= 0) & (usual >= 0) & (bias != usual)

    def _split(self, rows: slice) -> Split:
        bias = self.bias[rows]
        return Split(self.inputs[rows], self.labels[rows], bias if (bias >= 0).any() else None)

    def _column(self, name: str) -> np.ndarray:
        return np.load(arrays_folder(self.table) / f"{name}.npy")


def _stored_table(columns: dict[str, np.ndarray], summary: DatasetSummary) -> str:
    columns = columns | {"summary": np.array([json.dumps(summary.as_dict())])}

    def build(folder: Path) -> None:
        for name, column in columns.items():
            np.save(folder / f"{name}.npy", column)

    key = cache.digest([content_key(column.tobytes()).decode() for column in columns.values()])
    return stored_arrays(key, list(columns), build).name


def stored_inputs(images: Images, about: Any, origin: Origin, build: Callable[[Path], object]) -> str:
    """The name in the cache of the inputs that `build` writes. `about` is all else that they depend on."""

    def with_origin(folder: Path) -> None:
        build(folder)
        np.save(folder / "origin.npy", [origin.model_dump_json()])

    more = ["start"] if origin.names else ["views"] * bool(origin.frozen)
    key = cache.digest(content_key(b"".join(images.keys)).decode(), about, DECODING_VERSION)
    return stored_arrays(key, ["inputs", "origin", *more], with_origin).name


def pixel_inputs(images: Images, pool: Pool) -> str:
    side = images.framing.size

    def build(folder: Path) -> None:
        gather_pixels(images, pool, allocate(folder / "inputs.npy", (len(images), 3, side, side), np.uint8))

    return stored_inputs(images, images.framing.key, Origin(), build)
