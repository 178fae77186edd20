"""Whether a command may write to a folder: only to one that is empty, or that raydebias wrote."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raydebias.errors import InputError
from raydebias.store import layout
from raydebias.store.cache import PARTIAL
from raydebias.store.folder import Folder
from raydebias.store.written import Written

SHOWN = 3
# What file managers and git leave in a folder, and what a search leaves if it ends before its first record.
_LITTER = re.compile(
    r"\.DS_Store|Thumbs\.db|desktop\.ini|\.gitkeep|\.gitignore"
    rf"|{'|'.join(map(re.escape, (layout.LOCK, layout.ACTIVITY, layout.SEARCH_LOG, layout.STOP)))}"
    rf"|({layout.BACKBONES}/)?\.[0-9a-f]{{32}}{re.escape(PARTIAL)}"
    rf"|{layout.BACKBONES}/[0-9a-f]+\.safetensors"
)


@dataclass(frozen=True)
class Writer:
    """One kind of command."""

    records: tuple[str, ...]  # Its folder is known by any of these JSON files,
    keys: tuple[str, ...]  # which has these keys.
    names: tuple[str, ...] = ()  # The other files and folders that it writes over, or deletes from.

    def wrote(self, out: Folder) -> bool:
        return any(_keys_of(out, name) >= set(self.keys) for name in self.records)


SEARCH = Writer(
    (layout.STUDY, layout.STUDY_BACKUP),
    ("format", "command", "studies"),
    (
        layout.TRIALS,
        layout.RESULTS,
        layout.JOURNAL,
        layout.STATUS,
        layout.VERDICT,
        layout.EXAMPLES,
        layout.REPORT,
        *layout.TABLES,
        layout.EFFECTS,
        *layout.EFFECTS_FIGURES,
        layout.TENSORBOARD,
        layout.LOGS,
        layout.CHECKPOINTS,
        layout.KEPT_TRIALS,
        layout.MODELS,
        layout.PROXIES,
        layout.ROWS,
        layout.EXAMINATIONS,
    ),
)
AUDIT = Writer((layout.AUDIT_SUMMARY,), ("shortcut", "cues"), (layout.AUDIT,))
EVALUATION = Writer((layout.EVALUATION,), ("group_mean_accuracy", "confusion"), (layout.EVALUATION_PAGE,))
_MODEL = Writer((layout.MODEL_CARD,), ("format", "backbone", "preprocessing"))


def check_own(out: Folder, writer: Writer) -> None:
    """Commands may share a folder, as long as the newcomer's names are free in it."""
    if writer.wrote(out):
        return
    if out.exists(layout.WRITTEN) or any(other.wrote(out) for other in (SEARCH, AUDIT, EVALUATION, _MODEL)):
        names = (*writer.records, *writer.names)
        foreign = [name for name in names if out.exists(name) and not Written(out).is_recorded(name)]
    else:
        foreign = list(itertools.islice(itertools.filterfalse(_LITTER.fullmatch, _files(out)), SHOWN + 1))
    if foreign:
        listed = ", ".join(foreign[:SHOWN])
        if len(foreign) > SHOWN:
            listed += " and more"
        raise InputError(
            f"{out} holds files that are not known to be raydebias's own: {listed}. "
            "Writing there could destroy them, so nothing was written. Give --out a new or empty folder."
        )


def _keys_of(out: Folder, name: str) -> set[str]:
    try:
        record = json.loads(out.read(name) or b"{}")
    except (ValueError, RecursionError, IsADirectoryError):
        return set()
    return set(record) if isinstance(record, dict) else set()


def _files(out: Folder) -> Iterator[str]:
    """One by one, since a slip may name a whole disk. A link to a folder counts as a file."""
    if out.remote:
        yield from (name for name in out.files() if name != layout.LEASE)
        return
    for parent, folders, files in os.walk(out.location):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in sorted(files + links):
            yield Path(parent, name).relative_to(out.location).as_posix()
