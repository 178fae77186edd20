"""Pages get passed on, so they say nothing of where a user's files lie."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from raydebias.config.document import PATH_KEYS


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
