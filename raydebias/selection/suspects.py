"""Finds wrong labels on frozen features. Other images teach a conflict's label, and argue against a wrong one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.maths import linear
from raydebias.maths.screening import mislabelled_below
from raydebias.training.bank import out_of_fold, outside_folds, plain_heads

# Heavy, so that the judge learns what many images share and no single one.
PENALTY = 1e-3


@dataclass(frozen=True)
class LabelJudge:
    """A class-balanced linear head's logits, out of fold, and the labels that it takes to be wrong."""

    held_out: Tensor
    suspects: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, folds: Tensor, classes: int) -> "LabelJudge":
        weights = linear.judging_weights(labels, outside_folds(folds), classes)
        logits = out_of_fold(features, plain_heads(features, labels, weights, classes, PENALTY), folds)
        behind = logits - logits.amax(dim=1, keepdim=True)
        own = behind.gather(1, labels[:, None]).squeeze(1)
        # Images that it gets right show, under their other labels, what a wrong label looks like.
        of_right_ones = behind[own == 0]
        relabelled = of_right_ones[of_right_ones < 0]
        bound = mislabelled_below(own[own < 0].cpu(), relabelled.cpu(), may_be_all=True)
        doubted = own < min(bound, 0)
        # Never most of a class: then the judge has not learnt that class.
        shares = torch.bincount(labels, doubted.double()) / torch.bincount(labels).clamp(min=1)
        return cls(logits, doubted & (shares < 0.5)[labels])
