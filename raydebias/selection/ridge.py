"""Proxies on a frozen backbone: ridge classifiers at several depths, since no one depth takes every shortcut."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.data.dataset import POOLED, POOLED_SPLITS, Dataset
from raydebias.maths import linear
from raydebias.methods.heads import Heads
from raydebias.models.weights import pack
from raydebias.selection import trust
from raydebias.selection.folds import assign_folds
from raydebias.selection.objectives import worst_side_accuracy
from raydebias.selection.pick import FOUND
from raydebias.selection.suspects import LabelJudge
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.manifest import ProxySummary
from raydebias.training.factory import MethodFactory
from raydebias.training.heads import out_of_fold, outside_folds, train_bank

# In units of the mean variance. The heavy one leaves only a view's strongest directions.
PENALTIES = {"light": 1.0, "heavy": 1000.0}
# Past this many images times classes, one head for each proxy judges it: the whole bank would take many minutes.
WHOLE_BANK_UP_TO = 100_000
LAST_VIEW = "features"


@dataclass(frozen=True)
class RidgeProxies:
    """Frozen for a whole study. Rows are the training images followed by the validation images."""

    folds: Tensor
    suspects: Tensor  # Images whose label looks wrong. They train no proxy or head, and count in no blind score.
    predictions: Tensor  # (proxy, row), out of fold.
    margins: Tensor  # (proxy, row): the label's score less the best other class's.
    coefficients: Tensor  # Of the best proxy, refitted on all rows.
    second_opinions: Tensor  # The class that the judge of labels gives each row, out of fold.
    about: dict[str, Any]

    @classmethod
    def fit(cls, factory: MethodFactory, spec: ProxySpec) -> "RidgeProxies":
        dataset, labels, classes = factory.dataset, factory.train.labels, len(factory.dataset.classes)
        folds = assign_folds(labels, dataset.units(POOLED), spec.cv_folds, spec.seed)
        judge = LabelJudge.fit(factory.train.inputs.to(labels.device), labels, folds, classes)
        checked = dataset.checked(POOLED).to(labels.device)
        kept = ~judge.suspects | checked
        weights = linear.judging_weights(labels, outside_folds(folds) & kept[:, None], classes)
        names, predictions, margins, refits = [], [], [], []
        for name in (*dataset.info["views"], LAST_VIEW):
            view = view_of(dataset, POOLED, name).to(labels.device)
            fitted = [linear.ridge(view, labels, column, classes, [*PENALTIES.values()]) for column in weights.T]
            for penalty, coefficients in zip(PENALTIES, torch.stack(fitted, dim=1), strict=True):
                scores = out_of_fold(view, coefficients, folds)
                names.append((name, penalty))
                predictions.append(scores.argmax(dim=1))
                others = scores.scatter(1, labels[:, None], -torch.inf).max(dim=1).values
                margins.append(scores.gather(1, labels[:, None]).squeeze(1) - others)
                refits.append(coefficients[-1])
        depths = torch.arange(len(names), device=labels.device) // len(PENALTIES)
        guesses = trust.Guesses(torch.stack(predictions), torch.stack(margins), depths)
        bank = train_bank(factory, folds, kept, guesses.classes, bank_for(len(labels), classes))
        found = trust.assess(bank, guesses, labels, kept, classes)
        best = trust.best_proxy(found)
        shallow = len(found) > len(PENALTIES) and trust.tells_class(found[0].accuracy, labels, classes)
        large = is_large(len(labels), classes)
        shortcut = trust.judge(shallow, found, len(labels), large)
        if large:
            best = trust.nearest_to_shortcut(found, best)
        about = {
            "shortcut": shortcut,
            "shallow": shallow,
            "evidence": float(found[best].errors > 0 and (shortcut == FOUND or not spec.guard)),
            "best": best,
            # Weak proxies' errors favour ERM. They steady the score of small data, and large data does without them.
            "scored_by_best": large,
            "proxies": [
                {"view": view, "penalty": penalty, "trusted": each.trusted} | dataclasses.asdict(each)
                for (view, penalty), each in zip(names, found, strict=True)
            ],
        }
        return cls(folds, ~kept, guesses.classes, guesses.margins, refits[best], judge.held_out.argmax(dim=1), about)

    def save(self, folder: Folder) -> None:
        tensors = {name: value for name, value in vars(self).items() if name != "about"}
        folder.write(layout.PROXY, pack(tensors, self.about))

    @property
    def names(self) -> list[str]:
        return [f"{proxy['view']}, {proxy['penalty']}" for proxy in self.about["proxies"]]

    @property
    def trusted(self) -> list[int]:
        return [index for index, proxy in enumerate(self.about["proxies"]) if proxy["trusted"]]

    @property
    def outdone(self) -> list[int]:
        """Those that may hold the true cue. A head that is trained against one leans on the shortcut."""
        return [index for index, proxy in enumerate(self.about["proxies"]) if proxy.get("outdone")]

    def for_methods(self, labels: Tensor) -> Tensor:
        """The best proxy's predictions. It agrees with every suspect label, so that none is weighted up."""
        return labels.where(self.suspects, self.predictions[self.about["best"]])

    @property
    def evidence(self) -> float:
        return self.about["evidence"]

    def blind_score(self, correct: Tensor, labels: Tensor, hard: Tensor, classes: int, rows: Tensor) -> float:
        """`rows` says which images the other arguments are of."""
        kept = ~self.suspects[rows]
        scoring = [] if self.about.get("scored_by_best") else self.trusted
        errors = self.predictions[scoring or [self.about["best"]]][:, rows] != labels
        if not self.evidence or not (errors & kept).any():
            return float(linear.judging_weights(labels, kept, classes).double() @ correct.double())
        return worst_side_accuracy(correct, errors, labels, kept, classes)

    def best_scores(self, dataset: Dataset, split: str) -> Tensor:
        view = view_of(dataset, split, self.about["proxies"][self.about["best"]]["view"])
        return linear.apply(view, self.coefficients.cpu())

    def summary(self, dataset: Dataset) -> ProxySummary:
        labels = dataset.labels(POOLED).to(self.folds.device)
        hard = (self.for_methods(labels) != labels).tensor_split([dataset.info["sizes"]["train"]])
        counts = {f"hard_{split}": int(mask.sum()) for split, mask in zip(POOLED_SPLITS, hard, strict=True)}
        more = {"images": len(labels), "suspects": int(self.suspects.sum()), "odds": None, "balance": 0.5}
        return ProxySummary(**counts | more | self.about)


def is_large(images: int, classes: int) -> bool:
    return images * classes > WHOLE_BANK_UP_TO


def bank_for(images: int, classes: int) -> Heads.Config:
    return Heads.Config(etas=[1.0], penalties=[1e-4], averaged=3) if is_large(images, classes) else Heads.Config()


def view_of(dataset: Dataset, split: str, name: str) -> Tensor:
    if name == LAST_VIEW:
        return dataset.inputs(split)
    widths = dataset.info["views"]
    return dataset.views(split).split([*widths.values()], dim=1)[[*widths].index(name)]
