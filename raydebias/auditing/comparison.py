"""`audit --compare`: how unlabelled images from the place of use differ from the training images."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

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

    def table(self, training: Images) -> list[dict[str, str]]:
        """to-label.csv. The target images that have a label already come last, so that it can replace the old list."""
        pictures = list(self.new.pictures())
        columns = [name.casefold() for name in self.new.extra_columns]
        rows = []
        for row in self.to_label:
            item = self.new.items[row]
            cells = dict(zip(columns, item.extra, strict=False))
            # Whole, so that the list works as a label file from anywhere.
            path = str(pictures[row]) if isinstance(pictures[row], Path) else item.name
            rows.append(
                {"path": path, "label": ""} | {name: cells.get(name.casefold(), "") for name in training.id_columns}
            )
        for item in training.where(training.target).items:
            rows.append({"path": item.name, "label": item.label} | dict.fromkeys(training.id_columns, item.group))
        return rows


def compare(listed: Images, training: Images, encoder: Encoder) -> Comparison:
    new, notes = _read(listed, training.framing)
    width = encoder.backbone.facts["features"]
    rows = reference_rows(torch.from_numpy(training.labels), torch.from_numpy(training.target), width)
    references = training.of_rows(rows.numpy())
    familiarity = Familiarity.fit(
        encoder.encode(references), torch.from_numpy(references.units), torch.from_numpy(references.target)
    )
    if familiarity is None:
        raise InputError(f"--compare needs {FEWEST_REFERENCES} training images that are no copies and share no id.")
    features = encoder.encode(new)
    closest = familiarity.cosines(features).max(dim=1)
    kinds = np.repeat(KINDS, [len(new), len(references)]).tolist()
    both = (new + references).with_column("label", kinds).with_column("noisy", [""] * len(kinds))
    both = decoded(replace(both, classes=KINDS, files=references.files, extra_columns=()), new.framing)
    return Comparison(
        new=new,
        images=both,
        unfamiliar=familiarity(features),
        likeness=familiarity.likeness(features),
        nearest=closest.indices,
        to_label=_drawn(new, training),
        cues=_cues(both) if len(new) >= 2 * FOLDS else [],
        notes=notes,
    )


def _drawn(new: Images, training: Images) -> list[int]:
    """At random, so that any first rows are a fair sample. By their pictures, so that a second list goes on alike."""
    rows = dict(zip(new.keys, range(len(new)), strict=True))
    return [rows[key] for key in sorted(rows.keys() - set(training.keys))[:MOST_TO_LABEL]]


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
