"""Finds the image that a path in a user's table stands for."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path

from raydebias.data.listing import Images


def _spelled(name: str) -> str:
    return os.path.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").strip())


class Places:
    """An image goes by its name in the data, or by its file's whole path, as `predict` writes it.

    A name that is an absolute path may be cut to its last parts, as on the audit's page. With `any_ending`, any may.
    """

    def __init__(self, listing: Images, any_ending: bool = False) -> None:
        self._rows = defaultdict(list)
        self._shortened = set()
        has_files = len(listing.files) in (len(listing.items), len(listing.items) + len(listing.left_out))
        files = listing.pictures() if has_files else [None] * len(listing.items)
        for row, (item, file) in enumerate(zip(listing.items, files, strict=True)):
            name = _spelled(item.name)
            whole = _spelled(str(file) if isinstance(file, Path) else item.name)
            for known in {name, whole}:
                self._rows[known].append(row)
            if any_ending:
                self._shortened.add(whole)
            elif name.startswith("/"):
                self._shortened.add(name)
        self._by_ending: dict[int, dict[str, list[str]]] = {}

    def find(self, name: str) -> list[list[int]]:
        """The rows of up to two images that fit."""
        name = _spelled(name)
        if name in self._rows:
            return [self._rows[name]]
        fitting = self._endings(name.count("/") + 1).get(name, [])
        return [self._rows[whole] for whole in fitting[:2]]

    def _endings(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._by_ending:
            self._by_ending[depth] = defaultdict(list)
            for whole in self._shortened:
                self._by_ending[depth]["/".join(whole.split("/")[-depth:])].append(whole)
        return self._by_ending[depth]
