"""`audit --compare`: how unlabelled images from the place of use differ from the training images."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.errors import InputError
from raydebias.examine.cues import FOLDS, judge_cues
from raydebias.examine.encoders import Encoder
from raydebias.examine.measures import cue_columns
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import decoded
from raydebias.images.table import Images, refuse
from raydebias.models.familiarity import FEWEST_REFERENCES, Familiarity, reference_rows
from raydebias.store.findings import Cue
from raydebias.wording.findings import one_of_each_kind

MOST_IMAGES = 2000
MOST_TO_LABEL = 200
KINDS = ["new", "training"]


@dataclass(frozen=True)
class Comparison:
    new: Images
    images: Images  # Those, and then some training images. Their classes are the KINDS.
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
        pictures = zip(self.new.names, self.new.pictures(), strict=True)
        paths = [str(picture) if isinstance(picture, Path) else name for name, picture in pictures]
        return [paths[row] for row in self.to_label]


def compare(listed: Images, training: Images, encoder: Encoder) -> Comparison:
    new, notes = _read(listed, training.framing)
    width = encoder.backbone.facts["features"]
    rows = reference_rows(torch.from_numpy(training.labels), torch.from_numpy(training.target), width)
    references = training.of_rows(rows.numpy())
    familiarity = Familiarity.fit(encoder.encode(references), torch.from_numpy(references.units))
    if familiarity is None:
        raise InputError(f"--compare needs {FEWEST_REFERENCES} training images that are no copies and share no id.")
    features = encoder.encode(new)
    closest = familiarity.cosines(features).max(dim=1)
    directions = F.normalize(features)
    kinds = np.repeat(KINDS, [len(new), len(references)]).tolist()
    both = (new + references).with_column("label", kinds).with_column("noisy", [""] * len(kinds))
    both = decoded(replace(both, classes=KINDS, files=references.files), new.framing)
    return Comparison(
        new=new,
        images=both,
        unfamiliar=familiarity(features),
        likeness=familiarity.likeness(features),
        nearest=closest.indices,
        to_label=covering_order(directions @ directions.T, closest.values, MOST_TO_LABEL),
        cues=_cues(both) if len(new) >= 2 * FOLDS else [],
        notes=notes,
    )


def _read(listed: Images, framing: Framing) -> tuple[Images, list[str]]:
    count = len(listed)
    notes = []
    if count > MOST_IMAGES:
        listed = listed.where(np.random.default_rng(0).permutation(count) < MOST_IMAGES)
        notes.append(f"{MOST_IMAGES:,} of the {count:,} images to compare were drawn at random.")
    images = decoded(listed, framing)
    faults = images.unreadable
    if not images:
        refuse("None of the images to compare can be read:", faults)
    if faults:
        notes.append(f"Unreadable images are left out of the comparison ({len(faults):,} in all): {faults[0]}")
    return images, notes


def _cues(images: Images) -> list[Cue]:
    """Those of the pixels and the files that tell the two kinds of image apart."""
    columns = [column for column in cue_columns(images) if not column.given]
    rows = np.arange(len(images))
    cues = judge_cues(columns, images.labels, rows % FOLDS, KINDS, rows)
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
