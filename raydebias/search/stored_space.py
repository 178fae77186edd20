"""The space from which a search resumes that began with a shipped one. That may have changed since."""

import copy
from typing import Any

from raydebias.config.document import Document
from raydebias.config.ranges import Tree
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest


def stored_space(given: Document, manifest: Manifest, out: Folder) -> Document | None:
    """None where the user's own file, or another shipped space, is `given`.

    Settings are those that the search ran with. What it left out of the shipped space of its day, such as methods,
    cells or trials, is there again, so that a small first search can grow into the whole one.
    """
    if not given.shipped or not manifest.shipped or given.name != manifest.name:
        return None
    shipped = manifest.shipped
    tree = dict(manifest.space)
    tree["methods"] = shipped["methods"] | tree["methods"]
    tree["matrix"] = _matrix(tree["matrix"], shipped.get("matrix", {}))
    tree["search"] = _search(tree["search"], shipped.get("search", {}), manifest.defaults)
    tree["resources"] = shipped.get("resources", {})
    return Document(given.name, copy.deepcopy(tree), f"{out}/{layout.STUDY}", shipped=shipped)


def _matrix(stored: Tree, shipped: Tree) -> Tree:
    return {key: list(dict.fromkeys(values + shipped.get(key, []))) for key, values in stored.items()}


def _search(stored: Tree, shipped: Tree, defaults: Tree) -> Tree:
    def as_shipped(key: str) -> Any:
        return shipped.get(key, defaults[f"search.{key}"])

    return stored | {
        "trials": max(stored["trials"], as_shipped("trials")),
        "final_seeds": max(stored["final_seeds"], as_shipped("final_seeds")),
        "concurrency": as_shipped("concurrency"),
    }
