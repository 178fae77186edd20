"""What true bias labels say about a method's inner workings. None of it reaches the objective."""

import torch
from torch.nn import functional as F

from raydebias.data.dataset import Dataset, Split
from raydebias.methods.base import Method

SIMILARITY_IMAGES = 512


def diagnose(method: Method, train: Split, dataset: Dataset) -> dict[str, float]:
    """`train` holds the method's training rows, with the bias labels that it may not have."""
    offered = method.diagnostics()
    if train.bias is None or not offered:
        return {}
    truth = Split(train.inputs, train.labels.cpu(), train.bias.cpu())
    assert truth.bias is not None
    conflicting = dataset.conflicting(truth.labels, truth.bias)
    found: dict[str, float] = {}
    if "unbiased" in offered:
        chosen = offered["unbiased"].cpu()
        hits, claimed, real = int((chosen & conflicting).sum()), int(chosen.sum()), int(conflicting.sum())
        found |= {
            "split_precision": hits / max(claimed, 1),
            "split_recall": hits / max(real, 1),
            "split_f1": 2 * hits / max(claimed + real, 1),
        }
    if "embed" in offered:
        # Conflicting images are rare, so take as many of them as of the others.
        rows = torch.cat([_spread(mask, SIMILARITY_IMAGES // 2) for mask in (conflicting, ~conflicting)])
        vectors = F.normalize(method.run.predict(offered["embed"], method.run.split.take(rows)), dim=1).cpu()
        similarity = vectors @ vectors.T
        same_class, same_bias = (values[rows][:, None] == values[rows] for values in (truth.labels, truth.bias))
        # Undo that oversampling, so that each curve is a mean over the training set's own pairs.
        counts = torch.bincount(conflicting.long(), minlength=2) / torch.bincount(conflicting[rows].long(), minlength=2)
        weights = torch.outer(counts[conflicting[rows].long()], counts[conflicting[rows].long()]).fill_diagonal_(0)
        for name, mask in {
            "positives": same_class,
            "negatives": ~same_class,
            "contradicting_positives": same_class & ~same_bias,
            "contradicting_negatives": ~same_class & same_bias,
        }.items():
            if total := (weights * mask).sum():
                found[f"similarity_{name}"] = float((similarity * weights * mask).sum() / total)
    return {f"with_bias_labels/{name}": value for name, value in found.items()}


def _spread(mask: torch.Tensor, count: int) -> torch.Tensor:
    rows = mask.nonzero().squeeze(1)
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()]
