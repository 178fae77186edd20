"""BAR as it is published: flat train/ and test/, with files named <class>_<n>."""

import re
from pathlib import Path

from raydebias.data.listing import Listing
from raydebias.data.pictures import image_files
from raydebias.data.readers.file_names import by_file_name

_BAR_NAME = r"(?P<label>[^\d_][^_]*)_\d+"


def is_bar(folder: Path) -> bool:
    if not (folder / "test").is_dir() or not (folder / "train").is_dir():
        return False
    files = image_files(folder / "train")
    return bool(files) and all(path.parent.name == "train" and re.fullmatch(_BAR_NAME, path.stem) for path in files)


def list_bar(folder: Path) -> Listing:
    return by_file_name(folder, [(folder / split, split) for split in ("train", "test")], _BAR_NAME, "<class>_<n>")
