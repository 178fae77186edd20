"""Pictures for the pages. A strip is a few titled rows of them, which show one thing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from raydebias.models.nuisances.registry import NUISANCES
from raydebias.report.render import thumbnail
from raydebias.selection.examination import ORIGINAL, SEEN
from raydebias.store.findings import Cue
from raydebias.wording.cues import images_of
from raydebias.wording.reliance import title_of_edit, title_of_subjects

Picture = dict[str, str]
Strip = dict[str, Any]
Pixels = Callable[[Sequence[int]], Mapping[int, np.ndarray]]

SIDE = 168
# A cue whose name has one of these reads only that part of the picture, which is then outlined.
REGIONS = ("top left", "top right", "bottom left", "bottom right", "centre", "border")


def picture(pixels: np.ndarray, path: str = "", caption: str = "", side: int = SIDE) -> Picture:
    return {"src": thumbnail(pixels, side), "path": path, "caption": caption}


def strip(title: str, rows: Mapping[str, list[Picture]], region: str = "") -> Strip:
    titled = [{"title": name, "pictures": pictures} for name, pictures in rows.items()]
    return {"title": title, "rows": titled, "region": region}


def cue_strip(cue: Cue, title: str, pixels: Pixels, names: Sequence[str], labels: Sequence[str]) -> Strip:
    """`pixels`, `names` and `labels` go by the rows that the cue's examples have."""
    images = pixels([*cue.examples, *cue.contrasts])
    rows = {
        images_of(cue.sets_apart): [picture(images[row], names[row]) for row in cue.examples],
        "The others": [picture(images[row], names[row], labels[row]) for row in cue.contrasts],
    }
    is_of_pixels = not cue.name.startswith("the column")
    regions = [region for region in REGIONS if is_of_pixels and region in cue.name]
    return strip(title, rows, regions[0].replace(" ", "-") if regions else "")


def mistake(pixels: np.ndarray, row: Mapping[str, Any], side: int = SIDE) -> Picture:
    """`row` has the image's path, label, bias value, prediction and confidence."""
    group = f"{row['label']} with {row['bias']}" if row["bias"] else row["label"]
    caption = f"{group}, taken for {row['prediction']}"
    if row["confidence"] is not None:
        caption += f" ({row['confidence']:.0%} sure)"
    return picture(pixels, row["path"], caption, side)


def edits_strip(shown: Mapping[str, Tensor], sees_subject: bool) -> Strip:
    titles = {ORIGINAL: "Training images"}
    titles |= {name: title_of_edit(name) for name in NUISANCES}
    titles[SEEN] = title_of_subjects(sees_subject)
    rows = {}
    for name, title in titles.items():
        if name in shown:
            rows[title] = [picture(pixels.numpy()) for pixels in shown[name]]
    return strip(f"{len(shown[ORIGINAL])} of the images that were edited to measure what a model relies on.", rows)
