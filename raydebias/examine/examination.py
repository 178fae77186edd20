"""What the examiner leaves for a search's jobs and for its report. It is fixed for a whole study."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from raydebias.examine.encoders import as_bytes
from raydebias.images.table import Images
from raydebias.maths.linear import in_turn
from raydebias.models.nuisances.base import Nuisance, Sample
from raydebias.models.nuisances.registry import NUISANCES, Ignored
from raydebias.models.patch_kinds import PatchKinds
from raydebias.models.siglip import Names
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.store import layout
from raydebias.store.findings import Survey
from raydebias.store.folder import Folder

ORIGINAL = "original"
SEEN = "seen"


@dataclass(frozen=True)
class Examination:
    survey: Survey
    ignored: Ignored
    zoom: int
    # A few uint8 pictures: ORIGINAL, an edited copy under each nuisance's name, and their subjects alone as SEEN.
    shown: dict[str, Tensor]
    names: Names | None = None  # Where a model has SigLIP's features.
    # The last two are of the test images, and only measure final runs.
    inputs: dict[str, Tensor] = field(default_factory=dict)  # A sample and its copies, as the model's head takes them.
    plain_predictions: Tensor = field(default_factory=lambda: torch.zeros(0))  # Of a plain head on whole pictures.

    def keep(self, out: Folder, key: str) -> None:
        if self.load(out, key):
            return
        tensors = {"plain_predictions": self.plain_predictions}
        tensors |= with_prefix("ignored", self.ignored.state_dict())
        tensors |= with_prefix("inputs", self.inputs)
        tensors |= with_prefix("shown", self.shown)
        tensors |= with_prefix("names", self.names.state_dict() if self.names else {})
        record = {
            "format": layout.STUDY_FORMAT,
            "survey": self.survey.as_dict(),
            "ignores": list(self.ignored.nuisances),
            "zoom": self.zoom,
        }
        out.write(layout.examination(key), pack(tensors, record))

    @classmethod
    def load(cls, out: Folder, key: str) -> "Examination | None":
        """None where it is missing or damaged. The training images give it again."""
        try:
            tensors, record = unpack(out.read(layout.examination(key)) or b"")
        except SafetensorError:
            return None
        return cls(
            survey=Survey(**record["survey"]),
            ignored=Ignored.load(record["ignores"], under_prefix("ignored", tensors)),
            zoom=record["zoom"],
            inputs=under_prefix("inputs", tensors),
            shown=under_prefix("shown", tensors),
            names=Names.load(under_prefix("names", tensors)),
            plain_predictions=tensors["plain_predictions"],
        )


@dataclass(frozen=True)
class Edits:
    """A sample, and for each nuisance that its images have, a copy with that alone changed."""

    sample: Sample
    nuisances: dict[str, Nuisance]
    absent: dict[str, str]  # Why the images lack some of those.

    @classmethod
    def fit(cls, pixels: Tensor, labels: Tensor, tokens: Tensor | None, kinds: PatchKinds | None = None) -> "Edits":
        """Without `tokens`, no subject can be found. `kinds` are a user's, in place of those that the tokens give."""
        if tokens is not None:
            kinds = kinds or PatchKinds.fit(tokens)
        sample = Sample(pixels / 255, labels, tokens, kinds)
        usable = {name: each for name, each in NUISANCES.items() if tokens is not None or not each.changes_pictures}
        nuisances = {name: each.fit(sample) for name, each in usable.items()}
        absences = {name: nuisance.absence(sample) for name, nuisance in nuisances.items()}
        return cls(sample, nuisances, {name: why for name, why in absences.items() if why})

    @cached_property
    def originals(self) -> Tensor:
        return as_bytes(self.sample.images)

    @cached_property
    def copies(self) -> dict[str, Tensor]:
        present = {name: nuisance for name, nuisance in self.nuisances.items() if name not in self.absent}
        return {name: as_bytes(nuisance.edited(self.sample)) for name, nuisance in present.items()}

    def touched(self, name: str) -> Tensor:
        """An edit that changed nothing says nothing."""
        return (self.copies[name] != self.originals).flatten(1).any(dim=1)

    def reliance(self, name: str, before: Tensor, after: Tensor) -> float:
        """The share of a model's predictions that the edit changes."""
        return float((before != after)[self.touched(name)].double().mean())


def sample_rows(images: Images, count: int) -> list[int]:
    """Rising rows, from each class alike. By their keys, so that new images replace few."""
    by_key = np.argsort(images.keys, kind="stable")
    return sorted(by_key[in_turn(images.labels[by_key].tolist())[:count]].tolist())
