"""`audit --compare`: how unlabelled images from the place of use differ from the training images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.data.album import Album
from raydebias.data.dataset import POOLED, Dataset
from raydebias.data.listing import Listing, refuse
from raydebias.errors import InputError
from raydebias.models.familiarity import FEWEST_REFERENCES, Familiarity, reference_rows
from raydebias.selection.cue_values import album_columns, dataset_columns
from raydebias.selection.cues import FOLDS, judge_cues
from raydebias.store.findings import Cue
from raydebias.training.features import encoded
from raydebias.training.lens import Lens
from raydebias.wording.cues import one_of_each_kind

MOST_IMAGES = 2000
MOST_TO_LABEL = 200
KINDS = ["new", "training"]


@dataclass(frozen=True)
class Comparison:
    """Rows are the album's. A cue's rows go on from those to the `references`."""

    album: Album
    references: list[int]  # Rows of the training and validation images.
    unfamiliar: Tensor
    likeness: Tensor
    nearest: Tensor  # The reference that each image is most like.
    to_label: list[int]
    cues: list[Cue]
    notes: list[str]

    @property
    def unfamiliar_share(self) -> float:
        return float(self.unfamiliar.double().mean())

    @property
    def paths_to_label(self) -> list[str]:
        """Whole, so that the list works as a label file from anywhere."""
        items = self.album.listing.items
        pictures = self.album.listing.pictures()
        paths = [str(each) if isinstance(each, Path) else item.name for item, each in zip(items, pictures, strict=True)]
        return [paths[row] for row in self.to_label]


def compare(listing: Listing, dataset: Dataset, lens: Lens) -> Comparison:
    album, notes = _read(listing, dataset)
    known = encoded(dataset, lens).inputs(POOLED)
    rows = reference_rows(dataset.labels(POOLED), dataset.target(POOLED), known.shape[1])
    familiarity = Familiarity.fit(known[rows], torch.from_numpy(dataset.units(POOLED))[rows])
    if familiarity is None:
        raise InputError(f"--compare needs {FEWEST_REFERENCES} training images that are no copies and share no id.")
    pixels = np.concatenate([chunk.pixels() for chunk in album.chunks(range(len(album.keys)))])
    features = lens.of_pictures(torch.from_numpy(pixels))
    closest = familiarity.cosines(features).max(dim=1)
    directions = F.normalize(features)
    return Comparison(
        album=album,
        references=rows.tolist(),
        unfamiliar=familiarity(features),
        likeness=familiarity.likeness(features),
        nearest=closest.indices,
        to_label=covering_order(directions @ directions.T, closest.values, MOST_TO_LABEL),
        cues=_cues(album, dataset, rows.numpy()),
        notes=notes,
    )


def _read(listing: Listing, dataset: Dataset) -> tuple[Album, list[str]]:
    count = len(listing.items)
    notes = []
    if count > MOST_IMAGES:
        listing = listing.where((np.random.default_rng(0).permutation(count) < MOST_IMAGES).tolist())
        notes.append(f"{MOST_IMAGES:,} of the {count:,} images to compare were drawn at random.")
    album = Album.read(listing, dataset.framing)
    faults = [f"{listing.items[row].name}: {fault}" for row, fault in album.faults.items()]
    if not album.keys:
        refuse("None of the images to compare can be read:", faults)
    if faults:
        notes.append(f"Unreadable images are left out of the comparison ({len(faults):,} in all): {faults[0]}")
    return album, notes


def _cues(album: Album, dataset: Dataset, rows: np.ndarray) -> list[Cue]:
    """Those of the pixels and the files that tell the two kinds of image apart."""
    count = len(album.keys)
    if count < 2 * FOLDS:
        return []
    of_training = {column.name: column.values for column in dataset_columns(dataset, rows) if not column.given}
    columns = []
    for column in album_columns(album, []):
        if column.name in of_training:
            columns.append(column._replace(values=np.concatenate([column.values, of_training[column.name]])))
    kinds = np.repeat([0, 1], [count, len(rows)])
    numbers = np.arange(len(kinds))
    cues = judge_cues(columns, kinds, numbers % FOLDS, KINDS, numbers)
    return one_of_each_kind([cue for cue in cues if cue.tells != "nothing"])


def covering_order(likeness: Tensor, covered: Tensor, count: int) -> list[int]:
    """Greedy facility location: each next item most raises how like its nearest chosen one every item is.

    `covered` is that likeness before any is chosen. So items that are well covered already, and lone ones, come last.
    """
    order: list[int] = []
    for _ in range(min(count, len(covered))):
        gains = (likeness - covered).clamp_(min=0).sum(dim=1)
        gains[order] = -1
        order.append(int(gains.argmax()))
        covered = torch.maximum(covered, likeness[order[-1]])
    return order
