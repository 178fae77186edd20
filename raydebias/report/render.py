"""Fills the HTML templates, with pictures in strips. Pages get passed on, so they say nothing of where files lie."""

import base64
import io
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from raydebias.config.document import PATH_KEYS
from raydebias.examine.examination import ORIGINAL, SEEN
from raydebias.images.decoding.pixels import pixels_of
from raydebias.images.table import Images, Item
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.store.findings import Cue, FindingsSummary
from raydebias.wording.evaluation import describe_interval, group_name
from raydebias.wording.findings import MOST_WORDS, describe_cue, images_of, title_of_edit, title_of_subjects
from raydebias.wording.statement import TITLES

Picture = dict[str, str]
Strip = dict[str, Any]

SIDE = 168
MISTAKE_SIDE = 336  # They can be enlarged.
# A cue whose name has one of these reads only that part of the picture, which is then outlined.
REGIONS = ("top left", "top right", "bottom left", "bottom right", "centre", "border")


def render(template: str, private: Collection[str], **values: Any) -> bytes:
    """The `private` folders are cut from every value, but for one that the template escapes itself, as a command."""

    def public(value: Any) -> Any:
        is_text = type(value) is str and not value.startswith("data:image/")
        return without_folders(value, private) if is_text else value

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("raydebias.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=public,
    )
    templates.globals |= {"titles": TITLES, "group_name": group_name, "interval": describe_interval}
    # A file's name may hold bytes that are no text.
    return templates.get_template(template).render(values).encode(errors="replace")


def thumbnail(pixels: np.ndarray, side: int = 168) -> str:
    """Pixels (3, height, width) as an address that holds the picture itself."""
    image = Image.fromarray(pixels.transpose(1, 2, 0))
    image.thumbnail((side, side))
    subsampling = "4:4:4" if image.width < 100 else "4:2:0"  # A small picture needs all its colour.
    data = io.BytesIO()
    image.save(data, "jpeg", quality=85, subsampling=subsampling)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()


def private_folders(data_sections: Sequence[Mapping[str, Any]], *lists: Iterable[str]) -> set[str]:
    """Those above the paths in some `data` sections, and above each list's paths. What tells paths apart stays."""
    folders = set()
    for key in PATH_KEYS:
        name = key.removeprefix("data.")
        folders.update(_shared_folders(section.get(name) or "" for section in data_sections))
    for paths in lists:
        folders.update(_shared_folders(paths))
    return folders


def _shared_folders(paths: Iterable[str]) -> list[str]:
    by_top = defaultdict(list)
    folders = {os.path.dirname(path) for path in paths}  # noqa: PTH120 (a million paths take long)
    for parent in map(Path, folders):
        if parent.is_absolute() and parent != parent.parent:
            by_top[parent.parts[:2]].append(parent)
    return [os.path.commonpath(parents) for parents in by_top.values()]


def without_folders(text: str, folders: Iterable[str]) -> str:
    for folder in sorted(folders, key=len, reverse=True):
        text = re.sub(rf"(?<![\w./]){re.escape(folder + os.sep)}", "", text)
    return text


def short_names(names: Iterable[str]) -> dict[str, str]:
    """For each absolute path, the fewest last parts that tell all names apart. Corrections may name an image so."""
    parts = {name: os.path.normpath(name).split(os.sep) for name in names}  # noqa: PTH206
    absolute = {name: split for name, split in parts.items() if not split[0]}
    relative = {tuple(split) for split in parts.values() if split[0]}
    whole = {tuple(split) for split in absolute.values()}
    for depth in itertools.count(1):
        ends = {split[-depth:] for split in whole}
        if len(ends) == len(whole) and ends.isdisjoint(relative):
            break
    return {name: "/".join(split[-depth:]) for name, split in absolute.items()}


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


def words_strip(findings: FindingsSummary, images: Images) -> Strip | None:
    first = {f"{name}: {phrases[0].text}": phrases[0].examples for name, phrases in findings.words.items()}
    rows = {title: pictures_of(images, examples) for title, examples in list(first.items())[:MOST_WORDS]}
    title = "What sets a class's training images apart, besides its name. A model chose the words: check them here."
    return strip(title, rows) if rows else None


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
