"""Which images follow each proxy, which contradict it, which look mislabelled, and which are worth marking."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ModelSpec, ProxySpec, TrainSpec
from raydebias.data.dataset import POOLED, POOLED_SPLITS, SPLITS, Dataset
from raydebias.parallel import DistContext
from raydebias.selection.folds import assign_folds
from raydebias.selection.gce import GceProxy
from raydebias.selection.gce_screening import screen
from raydebias.selection.proxies import on_features, sized
from raydebias.selection.ridge import LAST_VIEW, RidgeProxies
from raydebias.selection.suspects import LabelJudge
from raydebias.store.manifest import ProxySummary
from raydebias.training.factory import MethodFactory

# Of every eight images to mark: conflicts teach most, typical ones name the usual value, and suspects get checked.
TURNS = ("conflict", "typical", "conflict", "conflict", "typical", "conflict", "suspect", "conflict")


@dataclass(frozen=True)
class Slices:
    """Rows are the training, validation and test images in turn. Proxies judge the first two, out of fold."""

    summary: ProxySummary
    folds: Tensor
    proxies: list[str]  # Those that are trusted, the best first; or else the best alone.
    predictions: Tensor  # (proxy, row)
    margins: Tensor  # (proxy, row): from -1, surely another class, to 1, surely the label.
    suspects: Tensor
    second_opinions: Tensor  # For each row, the class to consider if its label is wrong.


def find_slices(dataset: Dataset, model: ModelSpec, spec: ProxySpec, train: TrainSpec, dist: DistContext) -> Slices:
    if spec.kind == "ridge":
        return _by_ridge(on_features(dataset, model, dist), spec)
    return _by_gce(MethodFactory(dataset, model, dist), sized(spec, model, dataset, train.batch_size), train.precision)


def _by_ridge(factory: MethodFactory, spec: ProxySpec) -> Slices:
    dataset, found = factory.dataset, RidgeProxies.fit(factory, spec)
    # The test images get a judge that has seen their like too, or an unbiased test set's conflicts would look wrong.
    labels, units = torch.cat([*map(dataset.labels, SPLITS)]), np.concatenate([*map(dataset.units, SPLITS)])
    folds = assign_folds(labels, units, spec.cv_folds, spec.seed)
    judge = LabelJudge.fit(torch.cat([*map(dataset.inputs, SPLITS)]), labels, folds, len(dataset.classes))
    logits = judge.held_out[len(found.folds) :]
    doubted = judge.suspects[len(found.folds) :] & ~dataset.checked("test")
    shown = list(dict.fromkeys([found.about["best"], *found.trusted]))
    return Slices(
        found.summary(dataset),
        found.folds.cpu(),
        [_describe(found.about["proxies"][proxy], [*dataset.info["views"]]) for proxy in shown],
        found.predictions[shown].cpu(),
        found.margins[shown].cpu(),
        torch.cat([found.suspects.cpu(), doubted]),
        torch.cat([found.second_opinions.cpu(), logits.argmax(dim=1)]),
    )


def _describe(proxy: dict[str, Any], views: list[str]) -> str:
    view = proxy["view"]
    depth = "Last" if view == LAST_VIEW else "First" if view == views[0] else "Middle"
    trust = "" if proxy["trusted"] else ", not trusted"
    return f"{depth} layer ({view}, {proxy['penalty']} penalty): right on {proxy['accuracy']:.0%}{trust}"


def _by_gce(factory: MethodFactory, spec: ProxySpec, precision: str) -> Slices:
    dataset, test = factory.dataset, factory.load(factory.dataset.unseal_test())
    proxy = GceProxy.fit(factory, spec.model_copy(update={"screen_labels": False}), precision)
    train, val = map(proxy.predictions, POOLED_SPLITS)
    guesses = [train, val, proxy.probabilities(factory, test).argmax(dim=1)]
    screened = screen(factory, spec, precision, train, (factory.load(dataset.val), val), (test, guesses[2]))
    doubted = (torch.cat(guesses) != torch.cat(screened)) & ~torch.cat([*map(dataset.checked, SPLITS)])
    labels, predictions = dataset.labels(POOLED), torch.cat([train, val])
    margins = (2 * torch.cat([*map(proxy.confidence, POOLED_SPLITS)]) - 1).clamp(min=0) * torch.where(
        predictions == labels, 1, -1
    )
    folds = assign_folds(labels, dataset.units(POOLED), spec.cv_folds, spec.seed)
    names = ["A quickly trained network"]
    return Slices(proxy.summary(dataset), folds, names, predictions[None], margins[None], doubted, torch.cat(guesses))


def marking_order(slices: Slices, labels: Tensor, known: Tensor) -> list[int]:
    """The proxies' rows, those whose bias value would teach most first. `known` ones come last."""
    margins = (slices.margins / slices.margins.std(dim=1, keepdim=True).clamp(min=1e-9)).mean(dim=0)
    rising = margins.argsort(stable=True)
    unknown = rising[~known[rising]]
    doubted = slices.suspects[unknown]
    plain = unknown[~doubted]
    falling = [plain[labels[plain] == label].flip(0) for label in labels.unique()]
    # A class's very surest images are near copies of each other, so the typical ones start a quarter of the way down.
    typical = itertools.zip_longest(*(rows[len(rows) // 4 :].tolist() for rows in falling))
    queues = {
        "conflict": iter(plain.tolist()),
        "typical": (row for turn in typical for row in turn if row is not None),
        "suspect": iter(unknown[doubted].flip(0).tolist()),
    }
    turns = (next(queues[kind], None) for kind in itertools.islice(itertools.cycle(TURNS), 2 * len(unknown)))
    return list(dict.fromkeys([*(row for row in turns if row is not None), *unknown.tolist(), *rising.tolist()]))
