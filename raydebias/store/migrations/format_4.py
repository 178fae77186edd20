"""From format 4 to format 5."""

from typing import Any

import numpy as np

from raydebias.store.folder import Folder
from raydebias.store.migrations.editing import pin

LISTS = ".lists.json"


def study(record: dict[str, Any]) -> None:
    pin(record, "data", "held_out", "all")
    pin(record, "data", "descriptions", None)
    pin(record, "data", "site_column", None)
    pin(record, "model", "names", "none")


def model_card(record: dict[str, Any]) -> None:
    record |= dict.fromkeys(("names", "offsets", "training_shares", "expected_shares"))


def rows(record: dict[str, Any]) -> None:
    """Fewer kinds of id were sought, so one that is found now is no change in the data."""
    record.pop("id", None)


def seen(arrays: dict[str, np.ndarray]) -> None:
    arrays |= {"ids": arrays["keys"][:0], "id_rows": np.empty(0, np.int32)}


def digests(out: Folder, name: str) -> list[str]:
    """Only the lists had any, all in one file."""
    return (out.read_json(LISTS) or {}).get("digests", {}).get(name, [])
