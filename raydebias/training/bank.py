"""Hundreds of linear heads as one computation: for each probe, η and penalty, one for each fold and a refit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from raydebias.config.sections import ModelSpec, Settings
from raydebias.images.dataset import Dataset
from raydebias.maths import linear
from raydebias.models import siglip
from raydebias.models.weights import pack, unpack
from raydebias.parallel import DistContext
from raydebias.training.factory import MethodFactory

# Past this many images times classes, one head for each probe judges it: the whole bank would take many minutes.
WHOLE_BANK_UP_TO = 100_000
# A bank takes as long as this many ERM steps for each image, class, η and penalty.
ERM_STEPS = 0.07
PLAIN_PENALTY = 1e-4


class BankConfig(Settings):
    etas: list[Annotated[float, Field(gt=0, le=10)]] = Field(
        [1.0, 1.5], min_length=1, max_length=20, description="Weights of log p(class | a probe's prediction)"
    )
    penalties: list[Annotated[float, Field(ge=1e-8, le=100)]] = Field(
        [1e-5, 1e-4, 1e-3], min_length=1, max_length=20, description="L2, on features of unit mean norm"
    )
    averaged: int = Field(16, ge=1, le=1000, description="How many of the best heads make the model")

    def cost(self, images: int, classes: int) -> float:
        """Roughly, in ERM steps."""
        return ERM_STEPS * len(self.etas) * len(self.penalties) * images * classes


def bank_penalty(pull: float) -> float:
    """The same pull towards the names, for a solver that scales both backbones' features together to a norm of 1."""
    return pull / (2 * siglip.NORM**2)


def is_large(images: int, classes: int) -> bool:
    return images * classes > WHOLE_BANK_UP_TO


def bank_for(images: int, classes: int) -> BankConfig:
    """The bank that judges the probes and starts fine-tuning."""
    if is_large(images, classes):
        return BankConfig(etas=[1.0], penalties=[1e-4], averaged=3)
    return BankConfig()


class Candidate(NamedTuple):
    probe: int | None  # None is ERM.
    eta: float
    penalty: float


@dataclass(frozen=True)
class Bank:
    candidates: list[Candidate]
    coefficients: Tensor  # (candidate, fold, feature, class). The last fold is the refit, and the last feature is 1.
    features: Tensor
    folds: Tensor

    def each_held_out(self) -> Iterator[Tensor]:
        """Each head's logits, out of fold. Many share one pass over the features, which costs more than they do."""
        classes = self.coefficients.shape[-1]
        at_once = max(linear.LOGIT_VALUES // (len(self.features) * classes), 1)
        for heads in self.coefficients.split(at_once):
            side_by_side = heads.movedim(0, 2).flatten(2)
            yield from out_of_fold(self.features, side_by_side, self.folds).split(classes, dim=1)


def on_features(dataset: Dataset, model: ModelSpec, dist: DistContext) -> MethodFactory:
    """What a bank trains on: the features of the training and validation images."""
    return MethodFactory(dataset.of_features, model.model_copy(update={"frozen": True}), dist, pooled=True)


def out_of_fold(features: Tensor, coefficients: Tensor, folds: Tensor) -> Tensor:
    logits = features.new_empty(len(features), coefficients.shape[-1])
    for fold in folds.unique().tolist():
        logits[folds == fold] = linear.apply(features[folds == fold], coefficients[fold])
    return logits


def outside_folds(folds: Tensor) -> Tensor:
    """Which rows train: a column without each fold, and a last one with them all."""
    return folds[:, None] != torch.arange(int(folds.max()) + 2, device=folds.device)


def train_bank(factory: MethodFactory, folds: Tensor, kept: Tensor, groups: Tensor, config: BankConfig) -> Bank:
    """`groups` has a row for each probe, with its prediction for each image. Only `kept` images train."""
    labels = factory.train.labels
    classes = factory.dataset.classes
    features = factory.train.inputs.to(labels.device)
    candidates = [Candidate(None, 0, penalty) for penalty in config.penalties]
    for probe, eta, penalty in itertools.product(range(len(groups)), config.etas, config.penalties):
        candidates.append(Candidate(probe, eta, penalty))

    def compute() -> bytes:
        target = factory.dataset.target.to(labels.device)
        weights = linear.site_weights(labels, outside_folds(folds) & kept[:, None], target, classes)
        # ERM has no offsets, so a last row of any groups serves it.
        rows = torch.cat([groups, torch.zeros_like(labels)[None]])
        counts = features.new_ones(len(rows), max(int(rows.max()) + 1, classes), classes)
        for table, row in zip(counts, rows, strict=True):
            table.index_put_((row, labels), weights[:, -1] * kept.sum(), accumulate=True)
        priors = (counts / counts.sum(dim=2, keepdim=True)).log()
        probes = [-1 if candidate.probe is None else candidate.probe for candidate in candidates]
        etas = features.new_tensor([candidate.eta for candidate in candidates])
        penalties = features.new_tensor([candidate.penalty for candidate in candidates])
        offsets = etas[:, None, None] * priors[probes]
        penalties += bank_penalty(factory.pull)
        start = factory.start
        heads = linear.logistic_heads(features, labels, weights, offsets, rows[probes], penalties, start, target)
        return pack({"heads": heads})

    about = ("heads", linear.STEPS, linear.TARGET_WEIGHT, linear.VARIANCE_PENALTY, linear.NEVER, candidates)
    tensors, _ = unpack(factory.cached(about, (folds, kept, groups), compute))
    return Bank(candidates, tensors["heads"].to(labels.device), features, folds)


def plain_heads(
    features: Tensor, labels: Tensor, weights: Tensor, classes: int, penalty: float, start: Tensor | None = None
) -> Tensor:
    """An ERM head for each column of `weights`."""
    no_offsets = features.new_zeros(1, 1, classes)
    one_group = torch.zeros_like(labels)[None]
    penalties = features.new_tensor([penalty])
    (heads,) = linear.logistic_heads(features, labels, weights, no_offsets, one_group, penalties, start)
    return heads


def without_target_images(factory: MethodFactory) -> Tensor:
    """The classes that a plain head gives the target images, where it has trained on the others alone."""
    labels = factory.train.labels
    features = factory.train.inputs.to(labels.device)
    target = factory.dataset.target.to(labels.device)
    classes = factory.dataset.classes
    weights = linear.class_weights(labels, ~target[:, None], classes)
    penalty = PLAIN_PENALTY + bank_penalty(factory.dataset.origin.pull)
    (head,) = plain_heads(features, labels, weights, classes, penalty, factory.start)
    return linear.apply(features[target], head).argmax(dim=1)
