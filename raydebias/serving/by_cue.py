"""A model's accuracy where each plain cue agrees with the label, and where it contradicts it."""

from dataclasses import dataclass

import numpy as np
import torch

from raydebias.data.decoding import decoded, keyed
from raydebias.data.listing import Images
from raydebias.data.pictures import Framing
from raydebias.data.readers.labels import with_classes
from raydebias.data.splitting import inseparable
from raydebias.errors import InputError
from raydebias.selection.cue_values import cue_columns
from raydebias.selection.cues import FOLDS, cue_scores, judge_cues, sample_for_cues
from raydebias.selection.folds import assign_folds
from raydebias.store.findings import Cue

# With fewer images beside the scored ones, the cues are sought among those too.
FEWEST_OTHERS = 50
# The folds are not the audit's. With half its caution, a cue that it only just names is named here too.
CAUTION = 0.5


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


def _teaching(listing: Images, scored: np.ndarray) -> np.ndarray:
    labels = listing.labels
    others = ~scored & (listing.splits != "test")
    if others.sum() < FEWEST_OTHERS or not _can_teach(labels[others]):
        others |= scored
    rows = np.flatnonzero(others)
    return np.isin(np.arange(len(labels)), rows[sample_for_cues(labels[rows], len(listing.classes))])


def _can_teach(labels: np.ndarray) -> bool:
    return bool((np.bincount(labels) >= FOLDS).sum() > 1)
