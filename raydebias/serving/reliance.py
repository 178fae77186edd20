"""How far any model that can be run relies on each nuisance: it answers for some images, and for edited copies."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import ModelSpec
from raydebias.data.decoding import pixels_of, typical_side
from raydebias.data.listing import Images
from raydebias.data.pictures import Framing
from raydebias.errors import RunError
from raydebias.models.choice import SMALLEST_INPUT, SMALLEST_PHOTO, chosen_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.pool import Pool
from raydebias.selection.examination import Edits
from raydebias.selection.examiner import SAMPLE, sample_rows
from raydebias.serving.runnable import Runnable
from raydebias.training.encoders import Tokens, remembered_backbone
from raydebias.training.hardware import choose_device

FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Probed:
    names: list[str]  # Of the sample.
    edits: Edits  # Its sample's labels are the model's predictions.
    answers: dict[str, Tensor]  # For each nuisance's copies.

    @property
    def shares(self) -> dict[str, float]:
        return {name: self.edits.reliance(name, self.edits.sample.labels, each) for name, each in self.answers.items()}


def probe_reliance(model: Runnable, images: Images, device: str) -> tuple[Probed | None, dict[str, str]]:
    """Also why any nuisance could not be measured."""
    rows = sample_rows(images, SAMPLE)
    pixels = torch.from_numpy(pixels_of(images, rows))
    predictions = model(pixels).logits.argmax(dim=1)
    if len(rows) < FEWEST_IMAGES:
        return None, dict.fromkeys(NUISANCES, f"it takes {FEWEST_IMAGES} images to measure")
    if len(predictions.unique()) < 2:
        return None, dict.fromkeys(NUISANCES, "it gives all these images the same class")
    tokens = None
    side = min(round(typical_side(images)), images.framing.size, SMALLEST_INPUT)
    no_subject = "the images are too small to find a subject in"
    if side >= SMALLEST_PHOTO:
        no_subject = "the backbone that finds the subject is not on this machine, and could not be downloaded"
        with contextlib.suppress(RunError):
            tokens = _tokens(pixels, side, device)
    # Its predictions stand for the labels, since a swap shows something only between images that it tells apart.
    edits = Edits.fit(pixels, predictions, tokens)
    answers = {name: model(copies).logits.argmax(dim=1) for name, copies in edits.copies.items()}
    unmeasured = {name: edits.absent.get(name, no_subject) for name in NUISANCES if name not in answers}
    return Probed(images.of_rows(rows).names, edits, answers), unmeasured


def _tokens(pixels: Tensor, side: int, device: str) -> Tensor:
    """From the audit's backbone, so that all models' figures compare."""
    backbone = remembered_backbone((3, side, side), chosen_model(ModelSpec(), side))
    encoder = Tokens(backbone, Framing(side), "auto", Pool(str(choose_device(device))))
    return encoder.encode_pixels(F.interpolate(pixels, side, mode="bilinear", antialias=True), "tokens")
