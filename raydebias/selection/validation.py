"""How a trial is scored: on the validation split, or out of fold on all training and validation images."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from raydebias.config.sections import ModelSpec, Objective, ProxySpec
from raydebias.data.dataset import Dataset, Split
from raydebias.errors import RunError
from raydebias.maths import calibration
from raydebias.maths.linear import class_weights
from raydebias.methods.base import Method
from raydebias.parallel import DistContext
from raydebias.selection.gce import GceProxy
from raydebias.selection.objectives import validate
from raydebias.selection.ridge import RidgeProxies
from raydebias.store.folder import Folder
from raydebias.training.factory import MethodFactory

Scores = tuple[float, dict[str, float]]


class Validation(Protocol):
    factory: MethodFactory

    def training_sets(self) -> list[tuple[MethodFactory, Tensor]]:
        """What to train a model on, each with the proxy's predictions. The last model is the one that ships."""

    def held_out(self, methods: Sequence[Method]) -> Tensor:
        """Logits for images that their model did not train on."""

    def score(self, logits: Tensor, objective: Objective) -> Scores: ...

    def temperature(self, logits: Tensor) -> float:
        """Where there is a shortcut, the images that contradict it count as much as the rest."""

    def hard_in_test(self, test: Split) -> Tensor: ...


class Holdout:
    def __init__(self, factory: MethodFactory, proxy: GceProxy) -> None:
        self.factory = factory
        self.proxy = proxy

    def training_sets(self) -> list[tuple[MethodFactory, Tensor]]:
        return [(self.factory, self.proxy.predictions("train").to(self.factory.dist.device))]

    def held_out(self, methods: Sequence[Method]) -> Tensor:
        return _finite(methods[0].run.predict(methods[0].model, self.factory.val.inputs))

    def score(self, logits: Tensor, objective: Objective) -> Scores:
        return validate(logits, self.factory.val, self._hard(), objective, self.proxy.blind_score)

    def temperature(self, logits: Tensor) -> float:
        hard = self._hard()
        weights = _sides_alike(hard, torch.ones_like(hard), float(self.proxy.tensors["evidence"]))
        return calibration.temperature(logits, self.factory.val.labels, weights)

    def _hard(self) -> Tensor:
        labels = self.factory.val.labels
        return self.proxy.hard("val", labels.cpu()).to(labels.device)

    def hard_in_test(self, test: Split) -> Tensor:
        return self.proxy.hard_among(self.factory, test)


class CrossValidation:
    def __init__(self, factory: MethodFactory, proxies: RidgeProxies) -> None:
        self.factory = factory
        self.proxies = proxies

    def training_sets(self) -> list[tuple[MethodFactory, Tensor]]:
        train, folds = self.factory.train, self.proxies.folds
        guesses = self.proxies.for_methods(train.labels)
        sets = [folds != fold for fold in range(int(folds.max()) + 2)]
        return [(self.factory.subset(rows), guesses[rows]) for rows in sets]

    def held_out(self, methods: Sequence[Method]) -> Tensor:
        inputs, folds = self.factory.train.inputs, self.proxies.folds
        logits = torch.empty(len(folds), len(self.factory.dataset.classes), device=folds.device)
        for fold, method in enumerate(methods[:-1]):
            logits[folds == fold] = method.run.predict(method.model, inputs[(folds == fold).to(inputs.device)]).float()
        return _finite(logits)

    def score(self, logits: Tensor, objective: Objective) -> Scores:
        return validate(logits, self.factory.train, self._hard(), objective, self.proxies.blind_score)

    def temperature(self, logits: Tensor) -> float:
        weights = _sides_alike(self._hard(), ~self.proxies.suspects, self.proxies.about["evidence"])
        return calibration.temperature(logits, self.factory.train.labels, weights)

    def _hard(self) -> Tensor:
        labels = self.factory.train.labels
        return self.proxies.for_methods(labels) != labels

    def hard_in_test(self, test: Split) -> Tensor:
        return self.proxies.best_scores(self.factory.dataset, "test").argmax(dim=1) != test.labels.cpu()


def uses_ridge(proxy: ProxySpec, model: ModelSpec) -> bool:
    return proxy.kind == "ridge" or (proxy.kind == "auto" and model.frozen is True)


def fit_proxy(
    dataset: Dataset, model: ModelSpec, spec: ProxySpec, precision: str, dist: DistContext
) -> GceProxy | RidgeProxies:
    if uses_ridge(spec, model):
        return RidgeProxies.fit(MethodFactory(dataset, model, dist, pooled=True), spec)
    return GceProxy.fit(MethodFactory(dataset, model, dist), spec, precision)


def open_validation(
    dataset: Dataset, model: ModelSpec, spec: ProxySpec, folder: Folder, dist: DistContext
) -> Validation:
    """`folder` holds the fitted proxy."""
    if uses_ridge(spec, model):
        return CrossValidation(MethodFactory(dataset, model, dist, pooled=True), RidgeProxies.load(folder, dist.device))
    return Holdout(MethodFactory(dataset, model, dist), GceProxy.load(folder, spec))


def _sides_alike(hard: Tensor, kept: Tensor, evidence: float) -> Tensor:
    return torch.lerp(kept / kept.sum(), class_weights(hard.long(), kept, 2), evidence)


def _finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise RunError("The model's outputs became nan. Try a lower train.lr.")
    return logits
