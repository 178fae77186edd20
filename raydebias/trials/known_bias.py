"""Completes a dataset's partly known bias values, for a study that reads them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raydebias.images.dataset import Dataset, map_array
from raydebias.images.decoding.store import stored_arrays
from raydebias.images.splits import usual_bias
from raydebias.images.table import Images
from raydebias.maths import linear
from raydebias.store.cache import digest
from raydebias.training.bank import out_of_fold, plain_heads

FEWEST_MARKS = 4  # Of each of two values, and of images whose value is not their class's commonest.
SURE = 0.9
THUMBNAIL = 8
COMPONENTS = 48  # Of each view.
PENALTY = 1e-5
# How far a class's shares count. At 1, a fifth of the conflicts are taken to follow their class.
SHARES_POWER = 0.5
FOLDS = 5


def known_values(images: Images) -> int:
    return len({item.bias for item in images.items} - {""})


def is_marked(images: Images) -> bool:
    """Whether someone gave enough bias values to be used: as corrections, or in a column that is filled in part."""
    known = [(item.noisy or item.label, item.bias) for item in images.items if item.bias]
    corrected = any("bias" in images.corrections.get(name, {}) for name in images.names)
    if len(known) == len(images) and not corrected:
        return False
    values = Counter(value for _, value in known)
    if sum(count >= FEWEST_MARKS for count in values.values()) < 2:
        return False
    # Where every class has one value, the groups are the classes, and their mean rewards the shortcut.
    usual: dict[str, int] = {}
    for (label, _), count in Counter(known).most_common():
        usual.setdefault(label, count)
    return len(known) - sum(usual.values()) >= FEWEST_MARKS


def with_spread_bias(dataset: Dataset) -> Dataset:
    bias = dataset.bias
    known = bias >= 0
    if known.all():
        return dataset
    labels = dataset.labels
    values, numbers = bias[known].unique(return_inverse=True)

    def build(folder: Path) -> None:
        chances = spread(_views(dataset), labels, bias.masked_scatter(known, numbers), dataset.classes, len(values))
        np.save(folder / "chances.npy", chances.numpy())

    folder = stored_arrays(digest(dataset.table, dataset.arrays, "spread"), ["chances"], build)
    sureness, guesses = map_array(folder / "chances.npy").max(dim=1)
    filled = bias.where(known, values[guesses])
    about = {
        "known": int(known.sum()),
        "spread": int((~known).sum()),
        "sure": float((sureness[~known] >= SURE).double().mean()),
        "agreement": float((values[guesses] == bias)[known].double().mean()),
    }
    usual = usual_bias(labels.numpy(), filled.numpy(), dataset.classes)
    return dataset.with_bias(filled, dataset.summary.model_copy(update={"usual_bias": usual, "spread": about}))


def _views(dataset: Dataset) -> list[Tensor]:
    """Without a frozen backbone, a thumbnail and each channel's quantiles show colour and brightness."""
    if dataset.origin.frozen:
        return list(dataset.of_features.views.values())
    chunks = dataset.inputs.split(64)
    small = torch.cat([torch.nn.functional.adaptive_avg_pool2d(chunk.float(), THUMBNAIL) for chunk in chunks])
    return [small.flatten(1), small.flatten(2).sort(dim=2).values.flatten(1)]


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
