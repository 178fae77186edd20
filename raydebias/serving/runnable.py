"""Any model that can be run on pictures: one of ours, an ONNX file, or a Python callable."""

import contextlib
import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.batches import as_float
from raydebias.images.decoding.pictures import Framing
from raydebias.maths.linear import QuickProducts
from raydebias.models.saved import SavedModel
from raydebias.training.hardware import choose_device

BATCH_VALUES = 2**21


class Scale(NamedTuple):
    """A model is fed (RGB in [0, 1] - mean) / spread."""

    about: str
    mean: tuple[float, ...] = (0,)
    spread: tuple[float, ...] = (1,)
    colours: str = "RGB"


USUAL_SCALE = "0..1"
RARE_SCALE = "caffe"
SCALES = {
    USUAL_SCALE: Scale("from 0 to 1"),
    "imagenet": Scale("normalised by ImageNet's mean and deviation", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "-1..1": Scale("from -1 to 1", (0.5,), (0.5,)),
    "0..255": Scale("from 0 to 255", (0,), (1 / 255,)),
    RARE_SCALE: Scale("from 0 to 255, less ImageNet's means", (0.48502, 0.45796, 0.40760), (1 / 255,), "BGR"),
}


class Outputs(NamedTuple):
    logits: Tensor
    unfamiliar: Tensor | None = None  # None where the model cannot tell.


@dataclass(frozen=True)
class Runnable:
    name: str  # A path, where it has one.
    classes: list[str]
    framing: Framing
    shape: tuple[int, int]  # The height and width that it takes. `framing` gives squares of the larger one.
    forward: Callable[[Tensor], Outputs]  # From scaled images, as (image, colour, height, width).
    layout: str = "(N, 3, {height}, {width})"  # As the model itself takes them.
    scale: str = USUAL_SCALE
    knows_scale: bool = False  # The model states it, so it is no guess.
    told_scale: bool = False  # The user has stated it.
    is_ours: bool = False
    saved: SavedModel | None = None

    @property
    def batch_size(self) -> int:
        return max(BATCH_VALUES // (3 * self.framing.size**2), 1)

    @property
    def fed(self) -> str:
        """In a sentence."""
        height, width = self.shape
        scale = SCALES[self.scale]
        fitted = "cropped at the centre" if self.framing.crop else "resized whole"
        return (
            f"The model was fed {scale.colours} images, {fitted} to {width}×{height}, with values {scale.about}, "
            f"in batches of shape {self.layout.format(height=height, width=width)}."
        )

    @property
    def identity(self) -> Any:
        """A file is known by its path, and a callable by its answers for some made-up pictures."""
        if os.path.isabs(self.name):  # noqa: PTH117
            return self.name
        side = self.framing.size
        pixels = np.random.default_rng(0).integers(0, 256, (2, 3, side, side), np.uint8)
        answers = []
        for scale in dict.fromkeys([self.scale, "0..255"]):
            with contextlib.suppress(InputError):  # Values that it was never meant for may break it.
                answers.append(self.scaled(scale)(torch.from_numpy(pixels)).logits.tolist())
        return self.name, answers

    def scaled(self, scale: str) -> "Runnable":
        return replace(self, scale=scale)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Outputs:
        """Of uint8 squares, as `framing` gives them."""
        with QuickProducts():
            parts = [self.forward(self._inputs(part)) for part in pixels.split(self.batch_size)]
        logits = torch.cat([part.logits.cpu() for part in parts])
        flags = [part.unfamiliar.cpu() for part in parts if part.unfamiliar is not None]
        return Outputs(logits, torch.cat(flags) if flags else None)

    def _inputs(self, pixels: Tensor) -> Tensor:
        images = as_float(pixels, torch.float32)
        if images.shape[-2:] != self.shape:
            images = F.interpolate(images, self.shape, mode="bilinear", antialias=True)
        scale = SCALES[self.scale]
        images = (images - torch.tensor(scale.mean).view(-1, 1, 1)) / torch.tensor(scale.spread).view(-1, 1, 1)
        return images.flip(1) if scale.colours == "BGR" else images


def model_framing(model: SavedModel, page: int | None) -> Framing:
    """How the model's training images were read, but for a page that the user has chosen."""
    framing = Framing.from_record(model.preprocessing)
    return framing._replace(page=page or framing.page)


def foreign_framing(shape: tuple[int, int], spec: DataSpec) -> Framing:
    crop = (1.0, "bilinear") if spec.resize == "crop" else None
    return Framing(max(shape), crop, (), spec.page)


def of_saved(model: SavedModel, wanted_device: str, page: int | None) -> Runnable:
    device = choose_device(wanted_device)
    if next(model.parameters()).device != device:
        model = copy.deepcopy(model).to(device)  # The caller's stays where it is.

    def forward(images: Tensor) -> Outputs:
        return Outputs(*model.judge(images.to(device)))

    framing = model_framing(model, page)
    shape = (framing.size, framing.size)
    return Runnable(model.location, model.classes, framing, shape, forward, knows_scale=True, is_ours=True, saved=model)


def of_callable(function: Callable[..., Any], classes: list[str], shape: tuple[int, int], spec: DataSpec) -> Runnable:
    """A module runs where its weights are, in evaluation mode, and is left as it was. A function gets CPU tensors."""
    name = getattr(function, "__name__", type(function).__name__)
    module = function if isinstance(function, nn.Module) else nn.Identity()
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))

    def forward(images: Tensor) -> Outputs:
        modes = {part: part.training for part in module.modules()}
        module.eval()
        try:
            output = function(images.to(weight))
        except Exception as error:  # It is the user's code.
            raise failed(name, tuple(images.shape), error) from error
        finally:
            for part, training in modes.items():
                part.training = training
        return Outputs(as_logits(getattr(output, "logits", output), len(images), classes, name))

    return Runnable(name, classes, foreign_framing(shape, spec), shape, forward)


def failed(name: str, shape: Sequence[int], error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0][:300]
    return InputError(
        f"{name} failed on a batch of RGB images of shape {tuple(shape)}: {type(error).__name__}: {cause}\n"
        "Check that the image size is the one that the model takes."
    )


def as_logits(output: Any, count: int, classes: list[str], name: str) -> Tensor:
    """Refuses anything but a score for each image and class. Probabilities become their logarithms."""
    try:
        scores = torch.as_tensor(output if isinstance(output, Tensor) else np.array(output)).detach().float().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must give an array of numbers, and gives {type(output).__name__}.") from None
    if scores.shape[2:] == (1, 1):  # A convolution can end a classifier.
        scores = scores.flatten(1)
    if scores.shape != (count, len(classes)):
        raise InputError(
            f"For {count} images, {name} gives an output of shape {tuple(scores.shape)}. With {len(classes)} classes "
            f"({', '.join(classes)[:200]}) it must be {(count, len(classes))}: a score for each class. "
            "Name every class that the model has, in the order of its outputs."
        )
    if scores.isnan().any() or scores.isposinf().any():
        raise InputError(f"{name} gives scores that are not finite, so it has no prediction for some images.")
    if (scores >= 0).all() and torch.allclose(scores.sum(dim=1), torch.ones(count), atol=2e-3):
        return scores.log()
    return scores
