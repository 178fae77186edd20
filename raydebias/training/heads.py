"""Hundreds of linear heads as one computation: for each proxy, η and penalty, one for each fold and a refit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from raydebias.maths import linear
from raydebias.methods.heads import Heads
from raydebias.models.weights import pack, unpack
from raydebias.training.factory import MethodFactory


class Candidate(NamedTuple):
    proxy: int | None  # None is ERM.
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
        for heads in self.coefficients.split(max(linear.LOGIT_VALUES // (len(self.features) * classes), 1)):
            yield from out_of_fold(self.features, heads.movedim(0, 2).flatten(2), self.folds).split(classes, dim=1)

    def refit(self, *chosen: int) -> Tensor:
        return self.coefficients[list(chosen), -1].mean(dim=0)


def out_of_fold(features: Tensor, coefficients: Tensor, folds: Tensor) -> Tensor:
    logits = features.new_empty(len(features), coefficients.shape[-1])
    for fold in folds.unique().tolist():
        logits[folds == fold] = linear.apply(features[folds == fold], coefficients[fold])
    return logits


def outside_folds(folds: Tensor) -> Tensor:
    """Which rows train: a column without each fold, and a last one with them all."""
    return folds[:, None] != torch.arange(int(folds.max()) + 2, device=folds.device)


def train_bank(factory: MethodFactory, folds: Tensor, kept: Tensor, groups: Tensor, config: Heads.Config) -> Bank:
    """`groups` has a row for each proxy, with its prediction for each image. Only `kept` images train."""
    labels, classes = factory.train.labels, len(factory.dataset.classes)
    features = factory.train.inputs.to(labels.device)
    candidates = [Candidate(None, 0, penalty) for penalty in config.penalties]
    candidates += itertools.starmap(Candidate, itertools.product(range(len(groups)), config.etas, config.penalties))

    def compute() -> bytes:
        weights = linear.class_weights(labels, outside_folds(folds) & kept[:, None], classes)
        # ERM has no offsets, so a last row of any groups serves it.
        rows = torch.cat([groups, torch.zeros_like(labels)[None]])
        counts = features.new_ones(len(rows), max(int(rows.max()) + 1, classes), classes)
        for table, row in zip(counts, rows, strict=True):
            table.index_put_((row, labels), weights[:, -1] * kept.sum(), accumulate=True)
        priors = (counts / counts.sum(dim=2, keepdim=True)).log()
        proxies = [-1 if candidate.proxy is None else candidate.proxy for candidate in candidates]
        etas, penalties = features.new_tensor([candidate[1:] for candidate in candidates]).T
        offsets = etas[:, None, None] * priors[proxies]
        return pack({"heads": linear.logistic_heads(features, labels, weights, offsets, rows[proxies], penalties)})

    data = factory.cached(("heads", linear.STEPS, candidates), (folds, kept, groups), compute)
    return Bank(candidates, unpack(data)[0]["heads"].to(labels.device), features, folds)
