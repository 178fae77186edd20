"""Finds wrong labels on frozen features. Other images teach a conflict's label, and argue against a wrong one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.maths import linear
from raydebias.maths.screening import mislabelled_below
from raydebias.training.heads import fold_weights, out_of_fold

# Heavy, so that the judge learns what many images share and no single one.
PENALTY = 1e-3


@dataclass(frozen=True)
class LabelJudge:
    """A class-balanced linear head, and the margin under which it takes a label to be wrong."""

    held_out: Tensor  # Its logits for the images that it was fitted on.
    coefficients: Tensor
    bound: float

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, folds: Tensor, classes: int) -> "LabelJudge":
        weights = fold_weights(labels, folds, folds >= 0, classes)
        offsets, groups = features.new_zeros(1, 1, classes), torch.zeros_like(labels)[None]
        (heads,) = linear.logistic_heads(features, labels, weights, offsets, groups, features.new_tensor([PENALTY]))
        logits = out_of_fold(features, heads, folds)
        own, behind = label_margins(logits, labels), logits - logits.max(dim=1, keepdim=True).values
        # Images that it gets right show, under their other labels, what a wrong label looks like.
        relabelled = behind[own == 0][behind[own == 0] < 0]
        return cls(logits, heads[-1], min(mislabelled_below(own[own < 0].cpu(), relabelled.cpu(), may_be_all=True), 0))

    def suspects(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Never most of a class: then the judge has not learnt that class."""
        doubted = label_margins(logits, labels) < self.bound
        shares = torch.bincount(labels, doubted.double()) / torch.bincount(labels).clamp(min=1)
        return doubted & (shares < 0.5)[labels]


def label_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """How far each label's logit lies under the highest."""
    return logits.gather(1, labels[:, None]).squeeze(1) - logits.max(dim=1).values
