"""The file that `predict` or `export` writes. It may replace only what the same command wrote there, unedited."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from raydebias.errors import InputError
from raydebias.images.decoding.pictures import is_image
from raydebias.store import layout
from raydebias.store.cache import cache_root, digest
from raydebias.store.folder import Folder
from raydebias.store.written import Written

_MODEL_FILES = (
    layout.MODEL_CARD,
    layout.WEIGHTS,
    layout.BACKBONE,
    layout.SIGLIP,
    layout.RESULT,
    layout.TESTED,
    layout.TRAINED_ON,
)


def _beside(path: Path, command: str) -> Written:
    """The folder is the user's, so the records are in the cache."""
    return Written(Folder.at(path.parent), command, Folder.at(cache_root() / "written" / digest(str(path.parent))))


def note_written(path: Path, command: str) -> None:
    with contextlib.suppress(OSError):  # A cache that cannot be written only makes the next command refuse.
        _beside(path, command).claim(path.name, path.read_bytes())


def out_file(out: str, command: str, inputs: Iterable[str] = ()) -> Path:
    """The file behind any links, once it is known that writing it destroys nothing."""
    path = Path(os.path.realpath(Path(out).expanduser()))
    if os.path.lexists(path) and not path.is_file():
        raise InputError(f"--out must name a file, and {out} is not one.")
    reason = _in_the_way(path, command, inputs)
    if reason:
        raise InputError(f"--out names {out}, which is {reason}. Nothing was written. Give --out another name.")
    nearest = next(parent for parent in path.parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {out}: {nearest} is not a writable folder.")
    return path


def _in_the_way(path: Path, command: str, inputs: Iterable[str]) -> str | None:
    if is_image(path):
        return "a picture's name"
    if path.name.casefold() in _MODEL_FILES:
        return "the name of a model's file"
    if not path.exists():
        return None
    given = (Path(place).expanduser() for place in inputs)
    if any(place.exists() and place.samefile(path) for place in given):
        return "one of the inputs"
    if path.stat().st_size and _beside(path, command).state(path.name) != "own":
        return f"a file that is not as `{command}` wrote it, and would be lost"
    return None
