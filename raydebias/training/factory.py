"""Builds methods and first stages on one dataset, for one rank, and says what true bias labels show of them."""

import contextlib
import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import ModelSpec, Settings, TrainSpec
from raydebias.images.batches import resident
from raydebias.images.dataset import Dataset, Split
from raydebias.images.decoding.store import content_key
from raydebias.methods.base import Method, Stage
from raydebias.methods.context import Tensors, TrainContext
from raydebias.models.weights import pack, unpack
from raydebias.parallel import DistContext
from raydebias.store import cache
from raydebias.store.cache import digest
from raydebias.store.folder import write_whole
from raydebias.training.hardware import describe_device, with_precision
from raydebias.training.loop import reseed, train_epoch

# Raise this whenever the loop would train a first stage differently.
STAGE_VERSION = 2
STAGES = "stages"  # Their folder in the cache.
# A search over a stage's own parameters adds an entry for each trial, so old ones must go.
BUDGET_BYTES = 2**31
SIMILARITY_IMAGES = 512


class MethodFactory:
    """`dataset` holds what the trained part of `model` takes: images, or features. `pooled` also trains on val."""

    def __init__(self, dataset: Dataset, model: ModelSpec, dist: DistContext, pooled: bool = False) -> None:
        self.dataset = dataset
        self.model = model
        self.dist = dist
        self.train = self.load(dataset.whole if pooled else dataset.train)
        self.start = None if dataset.start is None else dataset.start.to(dist.device)
        self.pull = 0 if self.start is None else dataset.pull
        self.stage_curves: list[dict[str, float]] = []  # For each epoch of the first stages.
        self._rows = torch.arange(len(self.train))

    def load(self, split: Split) -> Split:
        device = self.dist.device
        bias = None if split.bias is None else split.bias.to(device)
        return Split(resident(split.inputs, device), split.labels.to(device), bias)

    def subset(self, mask: Tensor) -> "MethodFactory":
        """A factory whose methods train on some of this one's rows."""
        part = copy.copy(self)
        part.train = self.train.where(mask)
        part.stage_curves = []
        part._rows = self._rows[mask.cpu()]
        return part

    def cached(self, about: Any, tensors: Iterable[Tensor], compute: Callable[[], bytes]) -> bytes:
        """`compute()`, once on this machine for these training rows, `about` and `tensors`."""
        hardware = (describe_device(self.dist.device), self.dist.size, torch.get_num_threads(), torch.__version__)
        contents = [content_key(tensor.cpu().contiguous().numpy()).decode() for tensor in (self._rows, *tensors)]
        data = (self.dataset.summary.fingerprint, self.dataset.arrays, self.model)
        return _cached(digest(STAGE_VERSION, about, data, contents, hardware), self.dist, compute)

    def build(
        self,
        method: type[Method],
        config: Settings,
        train: TrainSpec,
        seed: Any,
        proxy_predictions: Tensor,
        context: type[TrainContext] = TrainContext,
    ) -> Any:
        """A method ready for its first epoch. It sees bias labels only if it declares that it reads them."""
        train = with_precision(train, self.dist.device)
        if train.crop == "auto":
            train = train.model_copy(update={"crop": int(self.model.backbone == "mlp")})
        split = self.train
        if not method.reads_bias(config):
            split = dataclasses.replace(split, bias=None)

        def first_stage(stage: type, stage_config: Settings, changes: dict[str, Any]) -> Tensors:
            settings = _stage_settings(train, self.model, changes)
            # Whether the stage is cached must not move the method's own random numbers.
            with torch.random.fork_rng(devices=[]):
                return self._first_stage(stage, stage_config, settings, seed, proxy_predictions)

        classes = self.dataset.classes
        run = context(
            split,
            classes,
            self.model,
            train,
            self.dist,
            first_stage,
            proxy_predictions,
            row_wise=vars(method).get("row_wise", False),
            start=None if issubclass(method, Stage) else self.start,  # An auxiliary model is to take the shortcut.
            pull=self.pull,
        )
        if split.bias is not None:
            run.conflicting = self.dataset.true_conflicts(split.labels, split.bias)
        reseed(run, seed, "build")
        return method(config, run)

    def _first_stage(
        self, stage: type[Stage], config: Settings, train: TrainSpec, seed: Any, proxy_predictions: Tensor
    ) -> Tensors:
        seed = [seed, vars(stage).get("seed_key", stage.__name__)]

        def compute() -> bytes:
            method = self.build(stage, config, train, seed, proxy_predictions)
            curves = []
            for epoch in range(train.epochs):
                means = train_epoch(method, epoch, seed)
                logged = {f"stage/{name}": mean for name, mean in means.items()}
                curves.append(logged | diagnose(method, self.train, self.dataset))
                if method.finished:
                    break
            return pack(method.outputs(), curves)

        about = (inspect.getsource(stage), config, train, seed)
        outputs, curves = unpack(self.cached(about, [proxy_predictions], compute))
        self.stage_curves += curves
        return {name: tensor.to(self.dist.device) for name, tensor in outputs.items()}


def _stage_settings(train: TrainSpec, model: ModelSpec, changes: dict[str, Any]) -> TrainSpec:
    """A first stage takes from its run only what it must, so that trials share it."""
    settings = {"lr": 1e-3, "weight_decay": 0, "schedule": "constant"}
    settings |= train.model_dump(include={"batch_size", "min_steps", "precision", "accumulate"})
    settings |= changes
    if model.pretrained and not model.frozen:  # No faster than in the run, or the stage wipes out the weights.
        scale = min(train.lr * train.backbone_lr_scale / TrainSpec(**settings).lr, 1)
        inherited = train.model_dump(include={"warmup", "clip", "trained_blocks"})
        settings = inherited | {"backbone_lr_scale": scale} | settings
    return TrainSpec(**settings)


def _cached(key: str, dist: DistContext, compute: Callable[[], bytes]) -> bytes:
    """`compute()`, which all ranks must run together, or what it gave before."""
    path = cache.cache_root() / STAGES / f"{key}.safetensors"
    # A leader waiting for a lock would time its other ranks out; a group computes again instead.
    lock = cache.lock(STAGES, key[:2]) if dist.size == 1 else contextlib.nullcontext()
    with lock:
        data = dist.from_leader(_read(path) if dist.leads else None)
        if data is not None:
            return data
        data = compute()
        if dist.leads:
            with cache.naming_the_cache():
                write_whole(path, data)
            _evict()
        return data


def _read(path: Path) -> bytes | None:
    """None where the entry is missing or damaged, so that it is computed again."""
    try:
        data = path.read_bytes()
        safetensors.deserialize(data)
        os.utime(path)
    except (FileNotFoundError, SafetensorError):
        return None
    return data


def _evict() -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
        entries = [(path.stat(), path) for path in (cache.cache_root() / STAGES).glob("*.safetensors")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > BUDGET_BYTES:
                path.unlink()


def diagnose(method: Method, train: Split, dataset: Dataset) -> dict[str, float]:
    """`train` holds the method's training rows, with the bias labels that it may not have."""
    offered = method.diagnostics()
    if train.bias is None or not offered:
        return {}
    labels = train.labels.cpu()
    bias = train.bias.cpu()
    true_conflicts = dataset.true_conflicts(labels, bias)
    found: dict[str, float] = {}
    if "unbiased" in offered:
        found |= _split_quality(offered["unbiased"].cpu(), true_conflicts)
    if "embed" in offered:
        rows, weights = _balanced_rows(true_conflicts)
        embeddings = method.run.predict(offered["embed"], method.run.split.take(rows))
        vectors = F.normalize(embeddings, dim=1).cpu()
        found |= _similarities(vectors, labels[rows], bias[rows], weights)
    return {f"with_bias_labels/{name}": value for name, value in found.items()}


def _split_quality(unbiased: Tensor, true_conflicts: Tensor) -> dict[str, float]:
    hits = int((unbiased & true_conflicts).sum())
    claimed = int(unbiased.sum())
    real = int(true_conflicts.sum())
    return {
        "split_precision": hits / max(claimed, 1),
        "split_recall": hits / max(real, 1),
        "split_f1": 2 * hits / max(claimed + real, 1),
    }


def _balanced_rows(true_conflicts: Tensor) -> tuple[Tensor, Tensor]:
    """Conflicts are rare, so take as many of them as of the others. Each row's weight undoes that."""
    each = SIMILARITY_IMAGES // 2
    rows = torch.cat([_spread(true_conflicts, each), _spread(~true_conflicts, each)])
    kinds = true_conflicts.long()
    weights = torch.bincount(kinds, minlength=2) / torch.bincount(kinds[rows], minlength=2)
    return rows, weights[kinds[rows]]


def _similarities(vectors: Tensor, labels: Tensor, bias: Tensor, weights: Tensor) -> dict[str, float]:
    """The weighted mean cosine of each kind of pair that occurs."""
    similarity = vectors @ vectors.T
    pair_weights = torch.outer(weights, weights).fill_diagonal_(0)
    same_class = labels[:, None] == labels
    same_bias = bias[:, None] == bias
    kinds = {
        "positives": same_class,
        "negatives": ~same_class,
        "contradicting_positives": same_class & ~same_bias,
        "contradicting_negatives": ~same_class & same_bias,
    }
    found = {}
    for name, mask in kinds.items():
        total = (pair_weights * mask).sum()
        if total > 0:
            found[f"similarity_{name}"] = float((similarity * pair_weights * mask).sum() / total)
    return found


def _spread(mask: Tensor, count: int) -> Tensor:
    rows = mask.nonzero().squeeze(1)
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()]
