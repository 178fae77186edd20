"""Pictures for the pages. A strip is a few titled rows of them, which show one thing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from raydebias.data.decoding import pixels_of
from raydebias.data.listing import Images, Item
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.report.render import thumbnail
from raydebias.selection.examination import ORIGINAL, SEEN
from raydebias.store.findings import Cue
from raydebias.wording.cues import describe_cue, images_of
from raydebias.wording.reliance import title_of_edit, title_of_subjects

Picture = dict[str, str]
Strip = dict[str, Any]

SIDE = 168
MISTAKE_SIDE = 336  # They can be enlarged.
# A cue whose name has one of these reads only that part of the picture, which is then outlined.
REGIONS = ("top left", "top right", "bottom left", "bottom right", "centre", "border")


def picture(pixels: np.ndarray, path: str = "", caption: str = "", side: int = SIDE) -> Picture:
    return {"src": thumbnail(pixels, side), "path": path, "caption": caption}


def strip(title: str, rows: Mapping[str, list[Picture]], region: str = "") -> Strip:
    titled = [{"title": name, "pictures": pictures} for name, pictures in rows.items()]
    return {"title": title, "rows": titled, "region": region}


def pictures_of(images: Images, rows: Sequence[int], captions: Sequence[str] = ()) -> list[Picture]:
    shown = zip(rows, pixels_of(images, rows), captions or [""] * len(rows), strict=True)
    return [picture(pixels, images.items[row].name, caption) for row, pixels, caption in shown]


def cue_strip(cue: Cue, images: Images, title: str | None = None) -> Strip:
    """The cue's examples are rows of `images`."""
    classes = [images.classes[label] for label in images.labels[cue.contrasts]]
    rows = {
        images_of(cue.sets_apart): pictures_of(images, cue.examples),
        "The others": pictures_of(images, cue.contrasts, classes),
    }
    is_of_pixels = not cue.name.startswith("the column")
    regions = [region for region in REGIONS if is_of_pixels and region in cue.name]
    return strip(title or str(describe_cue(cue)), rows, regions[0].replace(" ", "-") if regions else "")


def mistake(pixels: np.ndarray, item: Item, prediction: str, confidence: float | None) -> Picture:
    group = f"{item.label} with {item.bias}" if item.bias else item.label
    caption = f"{group}, taken for {prediction}"
    if confidence is not None:
        caption += f" ({confidence:.0%} sure)"
    return picture(pixels, item.name, caption, MISTAKE_SIDE)


def edits_strip(shown: Mapping[str, Tensor], sees_subject: bool) -> Strip:
    titles = {ORIGINAL: "Training images"}
    titles |= {name: title_of_edit(name) for name in NUISANCES}
    titles[SEEN] = title_of_subjects(sees_subject)
    rows = {}
    for name, title in titles.items():
        if name in shown:
            rows[title] = [picture(pixels.numpy()) for pixels in shown[name]]
    return strip(f"{len(shown[ORIGINAL])} of the images that were edited to measure what a model relies on.", rows)
