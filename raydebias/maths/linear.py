"""Linear classifiers on fixed features, many in one computation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from raydebias.progress import Meter

FULL_CLASS = 20
STEPS = 40
# The softmax's curvature is at most a half, and less once a head is confident.
CURVATURE = 0.35
# Heads are trained in as few groups as keep their logits under this many values.
LOGIT_VALUES = 2**24
# Features are worked on in chunks of this many rows, so that only one whole copy of them is ever made.
CHUNK = 2**14
# The least share of a loss that target images have.
TARGET_WEIGHT = 0.8
# On the variance, within a class, of the logits that a head adds to its start. What differs between one class's
# images, such as their light or their surroundings, is also what a new site changes.
VARIANCE_PENALTY = 0.05
NEVER = -1e6  # As a logit.


def class_weights(labels: Tensor, used: Tensor, classes: int) -> Tensor:
    """Weights of the `used` rows that sum to 1 and give each class the same total. `used` may be (N, M)."""
    used = used.float()
    counts = used.new_zeros(classes, *used.shape[1:]).index_add_(0, labels, used)
    weights = used / counts.clamp(min=1)[labels]
    return weights / weights.sum(dim=0).clamp(min=1e-12)


def site_weights(labels: Tensor, used: Tensor, target: Tensor, classes: int) -> Tensor:
    """As `class_weights`, among the `target` images and among the others. A few dozen would otherwise be lost."""
    if not target.any():
        return class_weights(labels, used, classes)
    share = max(TARGET_WEIGHT, target.double().mean().item())
    target = target[:, None] if used.ndim == 2 else target
    at_home, there = (class_weights(labels, used & rows, classes) for rows in (~target, target))
    weights = torch.lerp(at_home, there, share)
    return weights / weights.sum(dim=0)


def judging_weights(labels: Tensor, used: Tensor, classes: int) -> Tensor:
    """As `class_weights`, but a class of a few images fades out: out of fold it is wrong whatever the model."""
    sizes = torch.bincount(labels, minlength=classes)[labels]
    if used.ndim == 2:
        sizes = sizes[:, None]
    weights = class_weights(labels, used, classes) * (sizes / FULL_CLASS).clamp(max=1).square()
    return weights / weights.sum(dim=0).clamp(min=1e-12)


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(CHUNK) for tensor in tensors), strict=True)


def ridge(features: Tensor, labels: Tensor, weights: Tensor, classes: int, penalties: Sequence[float]) -> Tensor:
    """Least-squares classifiers of standardised features, as (penalty, feature, class). The last feature is 1."""
    mean = weights @ features
    centred = features - mean
    squares = [share @ rows.square() for share, rows in _chunks(weights, centred)]
    spread = torch.stack(squares).sum(dim=0).sqrt()
    scale = torch.where(spread > 1e-6 * spread.max(), 1 / spread, 0)
    weighted = centred.mul_(scale).mul_(weights.sqrt()[:, None])
    targets = F.one_hot(labels, classes).to(features.dtype)
    gram = weighted.T @ weighted
    moments = weighted.T @ (targets * weights.sqrt()[:, None])
    identity = torch.eye(len(gram), device=gram.device)
    slopes = torch.stack([torch.linalg.solve(gram + penalty * identity, moments) for penalty in penalties])
    slopes *= scale[:, None]
    # Equal intercepts, or under a heavy penalty the largest class would always win. One with no weight never does.
    intercepts = -mean @ slopes
    intercepts += torch.where(weights @ targets == 0, NEVER, 0.0)
    return torch.cat([slopes, intercepts[:, None]], dim=1)


def apply(features: Tensor, coefficients: Tensor) -> Tensor:
    """The scores of classifiers (..., feature, class) whose last feature is 1, as (..., row, class)."""
    return features @ coefficients[..., :-1, :] + coefficients[..., -1:, :]


def logistic_heads(
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    offsets: Tensor,
    groups: Tensor,
    penalties: Tensor,
    start: Tensor | None = None,
    target: Tensor | None = None,
) -> Tensor:
    """Multinomial logistic regressions, as (head, column of `weights`, feature, class). The last feature is 1.

    Head h adds `offsets[h, groups[h, row]]` to a row's logits in training, and has the L2 penalty `penalties[h]` on
    features of unit mean norm. Each is trained once for each column of `weights`, which sums to 1.
    With a `start`, the penalty is on the distance from that head, and VARIANCE_PENALTY joins it.
    `target` images say nothing of a class that none of them has. Otherwise their site would count against that class.
    """
    given: Tensor | int = 0 if start is None else apply(features, start).T
    if target is not None and target.any():
        is_labelled = weights[target].T @ F.one_hot(labels[target], offsets.shape[-1]).to(weights) > 0
        given = given + NEVER * (~is_labelled[..., None] & target)
    variance_penalty = 0 if start is None else VARIANCE_PENALTY
    mean = features.mean(dim=0)
    inputs = F.pad(features, (0, 1), value=1)
    centred = inputs[:, :-1].sub_(mean)
    scale = 1 / centred.norm(dim=1).mean().clamp(min=1e-12)
    centred *= scale
    # In the eigenbasis each direction can take its own step size, which makes a few dozen steps enough.
    grams = [rows.T @ (rows * share) for rows, share in _chunks(centred, weights.mean(dim=1, keepdim=True))]
    variances, basis = torch.linalg.eigh(torch.stack(grams).sum(dim=0).double())
    basis = basis.to(inputs.dtype)
    for rows in centred.split(CHUNK):
        rows.copy_(rows @ basis)
    variances = F.pad(variances.clamp(min=0).to(inputs.dtype), (0, 1), value=1)
    empty = max(len(basis) - len(labels), 0)  # Few images span few directions, and the others get no gradient.
    inputs = inputs[:, empty:]
    variances = variances[empty:]
    basis = basis[:, empty:]
    at_once = max(LOGIT_VALUES // (weights.numel() * offsets.shape[-1]), 1)
    parts = zip(offsets.split(at_once), groups.split(at_once), penalties.split(at_once), strict=True)
    trained = []
    meter = Meter("Training heads", len(penalties), quiet_seconds=2)
    for part in parts:
        trained.append(_descend(inputs, variances, labels, weights, given, variance_penalty, *part))
        meter.add(len(trained[-1]))
    found = torch.cat(trained)
    slopes = scale * basis @ found[..., :-1, :]
    intercepts = found[..., -1:, :] - (mean @ slopes)[..., None, :]
    return torch.cat([slopes, intercepts], dim=-2) + (0 if start is None else start)


def _descend(
    inputs: Tensor,
    variances: Tensor,
    labels: Tensor,
    weights: Tensor,
    given: Tensor | int,
    variance_penalty: float,
    offsets: Tensor,
    groups: Tensor,
    penalties: Tensor,
) -> Tensor:
    """Nesterov's method. Rows come last, so that the softmax runs along whole vectors of them."""
    heads = len(penalties)
    classes = offsets.shape[-1]
    shifts = offsets[torch.arange(heads)[:, None], groups].mT[:, None].contiguous() + given
    targets = F.one_hot(labels, classes).T.to(inputs.dtype).contiguous()
    weights = weights.T[:, None].contiguous()
    decay = F.pad(penalties.view(-1, 1, 1, 1).expand(-1, 1, 1, len(variances) - 1), (0, 1))
    rates = 1 / ((CURVATURE + variance_penalty) * variances + decay)
    current = inputs.new_zeros(heads, len(weights), classes, len(variances))
    ahead = current
    for step in range(STEPS):
        logits = ahead @ inputs.T
        errors = (logits + shifts).softmax(dim=2).sub_(targets)
        if variance_penalty:
            errors.add_(_less_class_means(logits, labels, weights), alpha=variance_penalty)
        following = ahead - rates * (errors.mul_(weights) @ inputs + decay * ahead)
        ahead = following + step / (step + 3) * (following - current)
        current = following
    return current.mT


def _less_class_means(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Rows come last."""
    members = F.one_hot(labels, logits.shape[-2]).to(logits.dtype)
    means = (logits * weights) @ members / (weights @ members).clamp(min=1e-12)
    return logits - means @ members.T


def share(mask: Tensor) -> float | None:
    """The share of true entries, or None where there are no entries."""
    return int(mask.sum()) / len(mask) if len(mask) else None


def class_shares(labels: Tensor, classes: int) -> list[float]:
    return (labels.bincount(minlength=classes).double() / len(labels)).tolist()


def in_turn(labels: Sequence[int]) -> list[int]:
    """Positions: the first of each class, then the second of each, and so on."""
    seen: Counter[int] = Counter()
    turns = []
    for label in labels:
        turns.append(seen[label])
        seen[label] += 1
    return sorted(range(len(labels)), key=turns.__getitem__)


class QuickProducts(TorchFunctionMode):
    """For inference. On AMD's CPUs, oneDNN multiplies fp32 matrices twice as fast as MKL, which torch would use."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and torch.backends.mkldnn.is_available():
            inputs, weight, bias = args
            if inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
                return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()
        return function(*args, **kwargs or {})
