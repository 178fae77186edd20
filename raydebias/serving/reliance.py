"""How far any model that can be run relies on each nuisance: it answers for some images, and for edited copies."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ModelSpec
from raydebias.data.listing import Listing
from raydebias.data.pictures import decode_into
from raydebias.errors import RunError
from raydebias.maths.turns import in_turn
from raydebias.models.choice import SMALLEST_INPUT, SMALLEST_PHOTO, chosen_model
from raydebias.models.nuisances.base import Sample
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.models.patch_kinds import PatchKinds
from raydebias.pool import Pool
from raydebias.selection.examiner import SAMPLE, were_edited
from raydebias.serving.runnable import Runnable
from raydebias.training.encoding import as_bytes
from raydebias.training.features import remembered_backbone
from raydebias.training.hardware import choose_device
from raydebias.training.lens import Lens

FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Answered:
    pixels: Tensor  # uint8, as the model was given them.
    predictions: Tensor


@dataclass(frozen=True)
class Probed:
    listing: Listing  # The sample.
    original: Answered
    edited: dict[str, Answered]  # By the nuisance's name.
    unmeasured: dict[str, str]  # Why a nuisance is not among them.

    def touched(self, name: str) -> Tensor:
        return were_edited(self.edited[name].pixels, self.original.pixels)

    @property
    def shares(self) -> dict[str, float]:
        changed = {name: each.predictions != self.original.predictions for name, each in self.edited.items()}
        return {name: float(each[self.touched(name)].double().mean()) for name, each in changed.items()}


def probe_reliance(model: Runnable, listing: Listing, labels: np.ndarray, side: int, device: str) -> Probed:
    """`listing` has images that can be read, and `side` is their own typical one."""
    rows = sample_of(labels)
    listing = listing.of_rows(rows)
    pixels = pixels_for(model, listing)
    original = Answered(pixels, model(pixels).logits.argmax(dim=1))
    if len(rows) < FEWEST_IMAGES:
        return Probed(listing, original, {}, dict.fromkeys(NUISANCES, f"it takes {FEWEST_IMAGES} images to measure"))
    if len(original.predictions.unique()) < 2:
        return Probed(listing, original, {}, dict.fromkeys(NUISANCES, "it gives all these images the same class"))
    tokens = None
    no_subject = ""
    if side < SMALLEST_PHOTO:
        no_subject = "the images are too small to find a subject in"
    else:
        no_subject = "the backbone that finds the subject is not on this machine, and could not be downloaded"
        with contextlib.suppress(RunError):
            tokens = _tokens(listing, model, min(side, SMALLEST_INPUT), device)
    # Its predictions stand for the labels, since a swap shows something only between images that it tells apart.
    sample = Sample(pixels / 255, original.predictions, tokens, None if tokens is None else PatchKinds.fit(tokens))
    edited = {}
    unmeasured = {}
    for name, nuisance in NUISANCES.items():
        if nuisance.changes_pictures and tokens is None:
            unmeasured[name] = no_subject
            continue
        fitted = nuisance.fit(sample)
        absence = fitted.absence(sample)
        if absence:
            unmeasured[name] = absence
        else:
            copies = as_bytes(fitted.edited(sample))
            edited[name] = Answered(copies, model(copies).logits.argmax(dim=1))
    return Probed(listing, original, edited, unmeasured)


def sample_of(labels: np.ndarray, count: int = SAMPLE) -> np.ndarray:
    """Rows from each class in turn."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    return shuffled[in_turn(labels[shuffled].tolist())[:count]]


def pixels_for(model: Runnable, listing: Listing, side: int | None = None) -> Tensor:
    side = side or model.framing.size
    pixels = torch.zeros(len(listing.items), 3, side, side, dtype=torch.uint8)
    decode_into(pixels.numpy(), list(listing.pictures()), model.framing._replace(size=side))
    return pixels


def _tokens(listing: Listing, model: Runnable, side: int, device: str) -> Tensor:
    """From the audit's backbone, so that all models' figures compare."""
    backbone = remembered_backbone((3, side, side), chosen_model(ModelSpec(), side))
    pool = Pool(str(choose_device(device)))
    lens = Lens(backbone, model.framing._replace(size=side), "auto", pool, extras=("tokens",))
    return lens.of_pictures(pixels_for(model, listing, side), "tokens")
