"""What true bias labels say about a method's inner workings. None of it reaches the objective."""

import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.data.dataset import Dataset, Split
from raydebias.methods.base import Method

SIMILARITY_IMAGES = 512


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
