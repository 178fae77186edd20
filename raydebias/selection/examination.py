"""What the examiner leaves for a search's jobs and for its report. It is fixed for a whole study."""

from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from torch import Tensor

from raydebias.models.nuisances.registry import Ignored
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
    # The sample as the trained part of a model takes it: ORIGINAL, and an edited copy under each nuisance's name.
    inputs: dict[str, Tensor]
    shown: dict[str, Tensor]  # A few uint8 pictures under the same names, and their subjects alone as SEEN.
    plain_predictions: Tensor  # For the test images, of a plain head on whole pictures.

    def keep(self, out: Folder, key: str) -> None:
        if self.load(out, key):
            return
        tensors = {"plain_predictions": self.plain_predictions}
        tensors |= with_prefix("ignored", self.ignored.state_dict())
        tensors |= with_prefix("inputs", self.inputs)
        tensors |= with_prefix("shown", self.shown)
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
            plain_predictions=tensors["plain_predictions"],
        )


def changed_share(before: Tensor, after: Tensor) -> float:
    """Reliance: the share of predictions that an edit changes. Both are logits."""
    changed = before.argmax(dim=1) != after.argmax(dim=1)
    return float(changed.to(torch.float64).mean())
