"""What a frozen backbone makes of pictures. Each picture is encoded once, whichever data lists it."""

import contextlib
import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ModelSpec
from raydebias.errors import RunError
from raydebias.images.batches import as_float
from raydebias.images.dataset import Origin, stored_inputs
from raydebias.images.decoding.pictures import Framing, file_stamp
from raydebias.images.decoding.pixels import chunks
from raydebias.images.decoding.store import Chunk, PictureStore, allocate, content_key, rows_in_a_chunk
from raydebias.images.table import Images
from raydebias.maths.linear import QuickProducts
from raydebias.models.frozen import DEPTHS, FACTS_VERSION, FrozenBackbone
from raydebias.models.nuisances.registry import Ignored
from raydebias.pool import Hardware, Pool
from raydebias.progress import Meter
from raydebias.store import cache
from raydebias.training.hardware import choose_device, full_precision, precision_on

SECONDS_FOR_A_PIXEL = 1e-6  # Of a small backbone on one core.
# Raise this whenever a nuisance would make other pictures from the same state.
PICTURES_VERSION = 2
# Input values in one batch: on a CPU, few enough that a layer's activations stay in its cache.
BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}
MAPPED_ROWS = 2**14

Glances = dict[str, np.ndarray]  # By each nuisance's name. They spare a first look.


@dataclass(frozen=True)
class Encoder:
    """Of whole pictures. Its outputs are `features`, and `views` of what the earlier layers see."""

    backbone: FrozenBackbone
    framing: Framing
    wanted_precision: str
    pool: Pool
    nuisances: Ignored = field(default_factory=Ignored)  # Those that change the pictures.
    zoom: int = 1  # Pictures are read at this many times the side.
    task: ClassVar[str] = "Encoding images"

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every output of one batch."""
        return self.backbone.encode(images)

    def about(self, output: str) -> tuple:
        """All that an output depends on, but for the picture."""
        kind = "cpu" if self.pool.device == "cpu" else "cuda"
        shape = (3, self._side, self._side)
        return (self.backbone.facts["weights"]["digest"], shape, *self.framing.key, DEPTHS, self.precision, kind)

    def tasks(self, images: Images) -> Iterator[tuple[Chunk, Glances]]:
        return ((chunk, {}) for chunk in chunks(images, self._chunk_rows, self.pool, self.zoom))

    def of_kind(self, kind: "type[Encoder]", nuisances: Ignored | None = None, zoom: int = 1) -> "Encoder":
        return kind(self.backbone, self.framing, self.wanted_precision, self.pool, nuisances or Ignored(), zoom)

    def without(self, ignored: Ignored, zoom: int) -> "Encoder":
        return self.of_kind(Subjects, ignored.in_pictures(), zoom) if ignored.changes_pictures else self

    def with_pictures(self) -> "Encoder":
        """Of an encoder of subjects."""
        return self.of_kind(SubjectPictures, self.nuisances, self.zoom)

    def as_saved(self) -> "Encoder":
        """For test images, whose scores must be those that a saved model has."""
        return replace(self, wanted_precision=full_precision(self.precision))

    @property
    def precision(self) -> str:
        """What `auto` stands for on a GPU is known only where the GPU is."""
        if self.pool.device == "cpu":
            return precision_on(self.wanted_precision, torch.device("cpu"))
        return self.wanted_precision

    def core_seconds(self, pictures: int) -> float:
        return pictures * self._side**2 * SECONDS_FOR_A_PIXEL

    def store(self, output: str) -> PictureStore:
        return PictureStore(output, self.about(output))

    def encode(self, images: Images, output: str = "features", into: np.ndarray | None = None) -> Tensor:
        stores = {output: self.store(output)}
        first_rows = {key: row for row, key in reversed(list(enumerate(images.keys))) if key not in stores[output]}
        self._run(self.tasks(images.of_rows(list(first_rows.values()))), len(first_rows), stores)
        return torch.from_numpy(stores[output].get(images.keys, into))

    def encode_pixels(self, pixels: Tensor, output: str = "features", glances: Glances | None = None) -> Tensor:
        """Of uint8 pictures that no data lists, such as edited copies."""
        arrays = pixels.contiguous().numpy()
        given = glances or {}
        keys = [
            content_key(b"".join(map(np.ndarray.tobytes, row))) for row in zip(arrays, *given.values(), strict=True)
        ]
        stores = {output: self.store(output)}
        new = [row for row, key in enumerate(keys) if key not in stores[output]]
        tasks = []
        for start in range(0, len(new), self._chunk_rows):
            part = new[start : start + self._chunk_rows]
            chunk = Chunk([keys[row] for row in part], arrays[part], self.framing)
            tasks.append((chunk, {name: each[part] for name, each in given.items()}))
        self._run(tasks, len(new), stores)
        return torch.from_numpy(stores[output].get(keys))

    def feature_inputs(self, images: Images, ignored: Ignored | None = None) -> str:
        """For a Dataset. `ignored` has the nuisances that are taken out of the features."""
        facts = self.backbone.facts
        mapping = ignored or Ignored()

        def build(folder: Path) -> None:
            inputs = allocate(folder / "inputs.npy", (len(images), facts["features"]), np.float32)
            for rows in self.encode(images, "features", inputs).split(MAPPED_ROWS):
                rows.copy_(mapping.features(rows))
            views = allocate(folder / "views.npy", (len(images), sum(facts["views"].values())), np.float32)
            self.encode(images, "views", views)

        origin = Origin(frozen=facts["weights"], views=facts["views"])
        return stored_inputs(images, (self.about("features"), mapping.digest()), origin, build)

    @property
    def _side(self) -> int:
        return self.backbone.input_size or self.framing.size

    @property
    def _chunk_rows(self) -> int:
        if self.pool.device == "cpu":  # A quarter of the usual rows: the other cores wait for the last chunk.
            return rows_in_a_chunk(2 * max(self._side, self.framing.size))
        return rows_in_a_chunk(self.zoom * self.framing.size)

    def _run(self, tasks: Iterable[tuple[Chunk, Glances]], count: int, stores: dict[str, PictureStore]) -> None:
        """Keeps every output, and not only the one that was asked for."""
        if not count:
            return
        meter = Meter(self.task, count)
        worker = _Worker(replace(self, pool=Pool(), wanted_precision=self.precision))
        for keys, outputs in self.pool.map(worker, tasks, self.core_seconds(count), network=True):
            for output, values in outputs.items():
                if output not in stores:
                    stores[output] = self.store(output)
                new = [at for at, key in enumerate(keys) if key not in stores[output]]  # What is stored never changes.
                stores[output].add([keys[at] for at in new], values[new])
            meter.add(len(keys))


class Vectors(Encoder):
    """The `features` alone, for SigLIP."""

    task = "Matching images with the classes' names"

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"features": self.backbone.encoder(images)}


class Tokens(Encoder):
    """Also the `tokens` of the last block. They are large, so this is for samples."""

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.backbone.encode(images, with_tokens=True)


class FirstLook(Encoder):
    """Also each nuisance's glance, under its name, so that ignoring it later takes one more pass and not two."""

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.backbone.encode(images, with_tokens=self.nuisances.changes_pictures)
        tokens = outputs.pop("tokens", None)
        return outputs if tokens is None else outputs | self.nuisances.glances(tokens)

    def store(self, output: str) -> PictureStore:
        if output not in self.nuisances.nuisances:
            return super().store(output)
        return PictureStore("glances", self.about(output), Ignored({output: self.nuisances.nuisances[output]}).digest())


class Subjects(Encoder):
    """Of pictures without the nuisances."""

    task = "Encoding subjects"

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.backbone.encode(self._seen(images, glances))

    def _seen(self, images: Tensor, glances: Mapping[str, Tensor]) -> Tensor:
        side = self.framing.size
        glances = glances or self.nuisances.first_look(self.backbone.encoder, images, side)
        return self.nuisances.pictures(images, glances, side)

    def about(self, output: str) -> tuple:
        return (*super().about(output), self.nuisances.digest(), self.zoom, PICTURES_VERSION)

    def tasks(self, images: Images) -> Iterator[tuple[Chunk, Glances]]:
        first_look = self.of_kind(FirstLook, self.nuisances)
        stores = {name: first_look.store(name) for name in self.nuisances.nuisances}
        glanced = np.array([all(key in store for store in stores.values()) for key in images.keys], bool)
        # A saved model takes its first look at a shrunk copy of the larger picture, and so must the test images.
        glanced &= (images.splits != "test") | (self.zoom == 1)
        for chunk, _ in super().tasks(images.where(glanced)):
            yield chunk, {name: store.get(chunk.keys) for name, store in stores.items()}
        yield from super().tasks(images.where(~glanced))


class SubjectPictures(Subjects):
    """Also those `pictures` themselves, for a network that trains whole."""

    def forward(self, images: Tensor, glances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        seen = self._seen(images, glances)
        return self.backbone.encode(seen) | {"pictures": as_bytes(seen)}


def picture_inputs(images: Images, subjects: Encoder) -> str:
    """For a Dataset."""
    encoder = subjects.with_pictures()

    def build(folder: Path) -> None:
        encoder.encode(
            images, "pictures", allocate(folder / "inputs.npy", (len(images), *encoder.backbone.shape), np.uint8)
        )

    origin = Origin(first_look=encoder.backbone.facts["weights"])
    return stored_inputs(images, (encoder.about("pictures"), "pictures"), origin, build)


@dataclass
class _Worker:
    """Each process that it is sent to loads the backbone once."""

    encoder: Encoder
    device: torch.device | None = None

    @torch.no_grad()
    def __call__(self, task: tuple[Chunk, Glances], hardware: Hardware) -> tuple[list[bytes], dict[str, np.ndarray]]:
        chunk, glances = task
        precision = self.encoder.wanted_precision
        dtype = torch.float64 if precision == "fp64" else torch.float32
        device = self.device or self._load(hardware, dtype)
        pixels = torch.from_numpy(np.require(chunk.pixels(hardware.threads), requirements="W"))
        side = self.encoder.backbone.input_size or self.encoder.framing.size
        step = max(BATCH_VALUES[device.type] // 3 // side**2, 2)
        batches = []
        for start in range(0, len(pixels), step):
            rows = slice(start, start + step)
            own = {name: torch.from_numpy(each[rows]).to(device) for name, each in glances.items()}
            with (
                torch.autocast(device.type, torch.bfloat16, precision_on(precision, device) == "bf16"),
                QuickProducts(),
            ):
                batches.append(self.encoder.forward(as_float(pixels[rows].to(device), dtype), own))
        outputs = {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}
        if not outputs["features"].isfinite().all():
            raise RunError("The backbone's features are not finite. Try --set train.precision=fp32.")
        return chunk.keys, {
            name: (each.float() if each.is_floating_point() else each).numpy() for name, each in outputs.items()
        }

    def _load(self, hardware: Hardware, dtype: torch.dtype) -> torch.device:
        if hardware.threads:
            torch.set_num_threads(hardware.threads)
        self.device = choose_device(hardware.device)
        # Copies, since in the driver these are the caller's own.
        nuisances = copy.deepcopy(self.encoder.nuisances).to(self.device, dtype)
        self.encoder = replace(self.encoder, backbone=self.encoder.backbone.on(self.device, dtype), nuisances=nuisances)
        return self.device


def as_bytes(images: Tensor) -> Tensor:
    return (images * 255).round().clamp(0, 255).to(torch.uint8)


def remembered_backbone(shape: tuple[int, ...], model: ModelSpec) -> FrozenBackbone:
    """While its download is untouched, it is loaded only for new pictures: importing timm takes seconds."""
    from huggingface_hub import try_to_load_from_cache

    backbone = FrozenBackbone(model.backbone, shape, model.input_size)
    file = try_to_load_from_cache(f"timm/{model.backbone}", "model.safetensors")
    if isinstance(file, str):
        versions = (FACTS_VERSION, DEPTHS, version("timm"), torch.__version__)
        key = cache.digest(vars(backbone), file, file_stamp(Path(file)), versions)
        folder = cache.entry("backbones", key, lambda new: (new / "facts.json").write_text(json.dumps(backbone.facts)))
        with contextlib.suppress(OSError, ValueError):  # Damaged, it is only loaded after all.
            backbone.facts = json.loads((folder / "facts.json").read_bytes())
    return backbone
