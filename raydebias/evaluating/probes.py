"""What a model leans on: its accuracy on each side of a plain cue, and its answers for edited copies."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import ModelSpec
from raydebias.errors import InputError, RunError
from raydebias.examine.cues import FOLDS, cue_scores, judge_cues, sample_for_cues
from raydebias.examine.encoders import Tokens, remembered_backbone
from raydebias.examine.examination import Edits, sample_rows
from raydebias.examine.examiner import SAMPLE
from raydebias.examine.folds import assign_folds
from raydebias.examine.measures import cue_columns
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import decoded, keyed, pixels_of, typical_side
from raydebias.images.readers.columns import with_classes
from raydebias.images.splits import inseparable
from raydebias.images.table import Images
from raydebias.models.choice import SMALLEST_INPUT, SMALLEST_PHOTO, chosen_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.pool import Pool
from raydebias.serving.runnable import Runnable
from raydebias.store.findings import Cue
from raydebias.training.hardware import choose_device

# With fewer images beside the scored ones, the cues are sought among those too.
FEWEST_OTHERS = 50
# The folds are not the audit's. With half its caution, a cue that it only just names is named here too.
CAUTION = 0.5
FEWEST_IMAGES = 20


@dataclass(frozen=True)
class CueSides:
    images: Images  # The scored ones that can be read, and those on which the cues were judged.
    judged_on: int
    cues: list[Cue]  # Those that an audit would name. Their examples are rows of the images.
    readable: np.ndarray  # Which of the scored images are among them.
    agrees: list[np.ndarray]  # For each cue, and each of those.


def cue_sides(listing: Images, scored: np.ndarray, framing: Framing) -> CueSides:
    """Cues are named on the images that are not `scored`, which the model may have learnt from."""
    listing = with_classes(listing)
    classes = listing.classes
    teaches = _teaching(listing, scored)
    wanted = keyed(listing.where(teaches | scored))
    images = decoded(wanted, framing)
    rows = np.flatnonzero(teaches | scored)[np.isin(wanted.keys, images.keys)]
    readable = np.isin(np.flatnonzero(scored), rows)
    labels = images.labels
    teaches = teaches[rows]
    if not _can_teach(labels[teaches]):
        return CueSides(images, 0, [], readable, [])
    units = inseparable(images.keys, [item.group for item in images.items])
    folds = np.full(len(rows), FOLDS)  # The others have a fold of their own, which all these teach.
    try:
        folds[teaches] = assign_folds(torch.from_numpy(labels[teaches]), units[teaches], FOLDS, seed=0).numpy()
    except InputError:  # They are all copies of one picture, or share one id.
        return CueSides(images, 0, [], readable, [])
    columns = {column.name: column for column in cue_columns(images)}
    taught = [column.of(teaches) for column in columns.values()]
    judged = judge_cues(taught, labels[teaches], folds[teaches], classes, np.flatnonzero(teaches), CAUTION)
    cues = [cue for cue in judged if cue.tells != "nothing"]
    agrees = []
    for cue in cues:
        told = labels
        if cue.tells == "one class":
            told = (labels == classes.index(cue.label)).astype(int)
        guesses = cue_scores(columns[cue.name].values, told, folds, teaches).argmax(axis=1)
        agrees.append((guesses == told)[scored[rows]])
    return CueSides(images, int(teaches.sum()), cues, readable, agrees)


def _teaching(images: Images, scored: np.ndarray) -> np.ndarray:
    labels = images.labels
    others = ~scored & (images.splits != "test")
    if others.sum() < FEWEST_OTHERS or not _can_teach(labels[others]):
        others |= scored
    rows = np.flatnonzero(others)
    return np.isin(np.arange(len(labels)), rows[sample_for_cues(labels[rows], len(images.classes))])


def _can_teach(labels: np.ndarray) -> bool:
    return bool((np.bincount(labels) >= FOLDS).sum() > 1)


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
