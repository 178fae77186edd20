"""Finds a picture's subject from a backbone's last block, and makes a picture of the subject alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.errors import InputError
from raydebias.models.backbones import blocks_of

# A smaller grid has next to no places inside its outer ring.
SMALLEST_GRID = 5
# ImageNet's mean colour, which most backbones take as zero.
FILL = (0.485, 0.456, 0.406)
# Scores run from about -1 to 1. Above zero, so that no rim of the surroundings is left round the subject.
THRESHOLD = 0.1
# Under this score a pixel stays out whatever its colour, or the letters of a stamp would pass for a dark subject.
SURELY_OUTSIDE = -0.15
# An outline is drawn to the picture's edges on a copy of this side, within windows of about two patches.
OUTLINE_SIDE = 56
OUTLINE_REACH = 5
# Colours that vary less than this within a window are no edge.
FLAT_VARIANCE = 2e-4
# The middle of a solar cell or of a wall is as like its rim as this, in its tokens, and no colour steps by this much.
SAME_STUFF = 0.8
LEAST_STEP = 0.085


class NoSubjectError(InputError):
    """Why a backbone cannot find a subject."""


class Subjects(NamedTuple):
    masks: Tensor  # (image, 1, height, width), true on the subject.
    boxes: Tensor  # (image, 4): left, top, right and bottom, as shares of the picture's sides.
    found: Tensor  # (image,). Where false, the mask and the box are the whole picture.


def features_and_tokens(encoder: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """From one pass: the features, and the last block's output as (image, row, column, channel)."""
    blocks = blocks_of(encoder)
    if not blocks:
        raise NoSubjectError("it has no blocks that keep the picture's layout.")
    outputs = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append(output)

    with blocks[-1].module.register_forward_hook(keep):
        features = encoder(images)
    places = blocks[-1].places(outputs[0]) if outputs else None
    if places is None or math.isqrt(places.shape[1]) ** 2 != places.shape[1]:
        raise NoSubjectError("its last block is not a square grid of places.")
    side = math.isqrt(places.shape[1])
    if side < SMALLEST_GRID:
        raise NoSubjectError(
            f"its last block has {side}×{side} places, "
            f"and {SMALLEST_GRID}×{SMALLEST_GRID} are needed. Raise model.input_size."
        )
    return features, places.unflatten(1, (side, side))


def directions(tokens: Tensor, mean: Tensor) -> Tensor:
    return F.normalize(tokens.to(mean.dtype) - mean, dim=-1)


class SubjectFinder(nn.Module):
    """One linear map from a token to a score, which is positive on the subject. It holds no encoder."""

    mean: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("weight", torch.zeros(channels))
        self.register_buffer("bias", torch.zeros(()))

    def scores(self, tokens: Tensor) -> Tensor:
        """As (image, 1, row, column). They are all that `locate` and `look_again` need of the first pass."""
        scores = (directions(tokens, self.mean) * self.weight).sum(dim=-1)[:, None] + self.bias
        neighbours = F.avg_pool2d(scores, 3, stride=1, padding=1, count_include_pad=False)
        return (scores + neighbours) / 2 - THRESHOLD


def locate(images: Tensor, scores: Tensor) -> Subjects:
    """The subjects of square float images in [0, 1], which may be of another size than those that were scored."""
    with torch.autocast(images.device.type, enabled=False):
        spread = F.interpolate(scores.to(images.dtype), images.shape[-2:], mode="bilinear")
        masks = (_drawn_to_edges(images, scores.to(images.dtype)) > 0) & (spread > SURELY_OUTSIDE)
    rough = spread > 0
    # Where the outline leaves little of what was scored, the scores were weak, and the picture would be near blank.
    found = 2 * (rough & masks).sum(dim=(1, 2, 3)) > rough.sum(dim=(1, 2, 3))
    whole = ~found.view(-1, 1, 1, 1)
    left, right = _extent((rough | whole)[:, 0].any(dim=1))
    top, bottom = _extent((rough | whole)[:, 0].any(dim=2))
    return Subjects(masks | whole, torch.stack([left, top, right, bottom], dim=1).to(images.dtype), found)


def stands_out(images: Tensor, tokens: Tensor, scores: Tensor) -> Tensor:
    """Which images have a subject that is of other stuff than the rest, or that an edge parts from it."""
    subjects = locate(images, scores)
    on_subject = (scores[:, 0, :, :, None] > 0).to(tokens.dtype)
    likeness = F.cosine_similarity((tokens * on_subject).sum(dim=(1, 2)), (tokens * (1 - on_subject)).sum(dim=(1, 2)))
    small = F.interpolate(images, OUTLINE_SIDE, mode="area")
    inside = F.interpolate(subjects.masks.to(images.dtype), OUTLINE_SIDE)
    outer_rim, inner_rim = (F.max_pool2d(side, 5, 1, 2) - side for side in (inside, 1 - inside))
    outer, inner = (
        F.avg_pool2d(small * rim, 7, 1, 3) / F.avg_pool2d(rim, 7, 1, 3).clamp(min=1e-3)
        for rim in (outer_rim, inner_rim)
    )
    steps = (outer - inner).abs().amax(dim=1, keepdim=True) * outer_rim
    step = steps.sum(dim=(1, 2, 3)) / outer_rim.sum(dim=(1, 2, 3)).clamp(min=1)
    return subjects.found & ((likeness < SAME_STUFF) | (step > LEAST_STEP))


def look_again(images: Tensor, scores: Tensor, side: int) -> Tensor:
    """Each subject on a plain ground, enlarged to fill `side` pixels and not stretched. With none, the picture."""
    subjects = locate(images, scores)
    left, top, right, bottom = subjects.boxes[:, :, None].unbind(dim=1)
    # Sampling reads four pixels for each, so a larger copy is sampled finely and then averaged.
    fineness = math.ceil(images.shape[-1] / side)
    samples = side * fineness
    steps = (2 * torch.arange(samples, device=images.device, dtype=images.dtype) + 1) / samples - 1
    offsets = torch.maximum(right - left, bottom - top) * steps
    across = (left + right - 1 + offsets)[:, None, :].expand(-1, samples, -1)
    down = (top + bottom - 1 + offsets)[:, :, None].expand(-1, -1, samples)
    # Less the fill, both the surroundings and whatever is beyond the picture's edge are zero.
    fill = images.new_tensor(FILL).view(1, 3, 1, 1)
    painted = (images - fill) * subjects.masks
    zoomed = F.grid_sample(painted, torch.stack([across, down], dim=-1), align_corners=False)
    if fineness > 1:
        zoomed = F.avg_pool2d(zoomed, fineness)
    return zoomed + fill


def _extent(present: Tensor) -> tuple[Tensor, Tensor]:
    """Where the true values of each row start and end, as shares of its length."""
    length = present.shape[1]
    places = torch.arange(length, device=present.device, dtype=torch.float32)
    start = torch.where(present, places, length).amin(dim=1)
    end = torch.where(present, places + 1, 0).amax(dim=1)
    return start / length, end / length


def _drawn_to_edges(images: Tensor, scores: Tensor) -> Tensor:
    """A score for each pixel: in each window, the scores regressed on the colours (He, Sun and Tang's guided filter).

    A patch on the outline holds both subject and surroundings, and a rim of the surroundings is enough to learn from.
    """
    colours = F.interpolate(images, (OUTLINE_SIDE, OUTLINE_SIDE), mode="bilinear", antialias=True)
    scores = F.interpolate(scores, (OUTLINE_SIDE, OUTLINE_SIDE), mode="bilinear")
    mean_colours = _window_means(colours)
    mean_scores = _window_means(scores)
    moments = _window_means(colours * scores) - mean_colours * mean_scores
    columns = []
    for channel, unit in enumerate(torch.eye(3, device=images.device, dtype=images.dtype)):
        products = _window_means(colours * colours[:, channel, None])
        covariances = products - mean_colours * mean_colours[:, channel, None]
        columns.append(covariances + FLAT_VARIANCE * unit.view(1, 3, 1, 1))
    slopes = _solve(columns, moments)
    intercepts = mean_scores - (slopes * mean_colours).sum(dim=1, keepdim=True)
    lines = F.interpolate(_window_means(torch.cat([slopes, intercepts], dim=1)), images.shape[-2:], mode="bilinear")
    return (lines[:, :3] * images).sum(dim=1, keepdim=True) + lines[:, 3:]


def _window_means(maps: Tensor) -> Tensor:
    """By running sums: pooling is several times slower, and a GPU's matrix products may be too coarse."""
    window = 2 * OUTLINE_REACH + 1

    def sums(values: Tensor) -> Tensor:
        running = F.pad(values, (OUTLINE_REACH + 1, OUTLINE_REACH) * 2).cumsum(dim=-1)
        running = (running[..., window:] - running[..., :-window]).cumsum(dim=-2)
        return running[..., window:, :] - running[..., :-window, :]

    return sums(maps) / sums(maps.new_ones(maps.shape[-2:]))


def _solve(columns: list[Tensor], targets: Tensor) -> Tensor:
    """A symmetric, positive definite 3×3 system at each pixel, by elimination, since ONNX has no solver."""
    rows = [torch.cat([column, targets[:, row, None]], dim=1) for row, column in enumerate(columns)]
    for pivot in range(3):
        rows[pivot] = rows[pivot] / rows[pivot][:, pivot, None]
        for other in range(3):
            if other != pivot:
                rows[other] = rows[other] - rows[other][:, pivot, None] * rows[pivot]
    return torch.stack([row[:, 3] for row in rows], dim=1)
