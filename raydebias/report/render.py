"""Fills the HTML templates, escaping every value. Pages get passed on, so they say nothing of where files lie."""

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

from raydebias.config.document import PATH_KEYS
from raydebias.wording.evaluation import describe_interval, group_name
from raydebias.wording.statement import TITLES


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
