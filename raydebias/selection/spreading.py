"""Spreads known bias values to the images that have none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raydebias.maths import linear
from raydebias.training.bank import out_of_fold, plain_heads

COMPONENTS = 48  # Of each view.
PENALTY = 1e-5
# How far a class's shares count. At 1, a fifth of the conflicts are taken to follow their class.
SHARES_POWER = 0.5
FOLDS = 5


def spread(views: Sequence[Tensor], labels: Tensor, bias: Tensor, classes: int, values: int) -> Tensor:
    """Each image's probability of each bias value, from other images alone. `bias` is -1 where unknown.

    Marks are mostly conflicts, so they cannot say how common a value is in a class. A classifier learns the values'
    looks from them, and each class's shares follow from its predictions.
    """
    features = torch.cat([_leading_components(view) for view in views], dim=1)
    known = bias >= 0
    # Known images are dealt out first, so that every fold has its share of each value.
    folds = bias.argsort(stable=True).argsort() % FOLDS
    used = known[:, None] & (folds[:, None] != torch.arange(FOLDS + 1))
    # Equal groups keep the classifier from learning the class in place of the value.
    groups = labels * values + bias.clamp(min=0)
    weights = linear.class_weights(groups, used, classes * values)
    heads = plain_heads(features, bias.clamp(min=0), weights, values, PENALTY)
    logits = out_of_fold(features, heads, folds.where(known, FOLDS))
    return _with_class_shares(logits, labels, bias, classes)


def _leading_components(view: Tensor) -> Tensor:
    standard = (view - view.mean(dim=0)) / view.std(dim=0).clamp(min=1e-6)
    _, directions = torch.linalg.eigh((standard.T @ standard).double())
    projected = standard @ directions[:, -COMPONENTS:].float()
    return projected / projected.norm(dim=1).mean().clamp(min=1e-6)


def _with_class_shares(logits: Tensor, labels: Tensor, bias: Tensor, classes: int) -> Tensor:
    """Expectation-maximisation of p(value | class), after Saerens et al., 2002."""
    known = bias >= 0
    values = logits.shape[1]
    certain = torch.eye(values)[bias[known]]
    shares = torch.ones(classes, values)
    for _ in range(20):
        chances = (logits + shares.log()[labels]).softmax(dim=1)
        shares = torch.ones_like(shares).index_add_(0, labels, chances.index_put((known,), certain))
    return (logits + SHARES_POWER * shares.log()[labels]).softmax(dim=1)
