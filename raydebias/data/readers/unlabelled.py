"""Lists images that need no labels."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, Item, refuse
from raydebias.data.pictures import image_files
from raydebias.data.readers.choose import LABEL_FILES
from raydebias.data.readers.label_file import list_label_file
from raydebias.data.readers.parquet import list_parquet
from raydebias.errors import InputError


def find_images(places: Sequence[str], spec: DataSpec) -> Images:
    """Each place is an image, a folder, or a label file, which needs no labels."""
    paths = [Path(place).expanduser() for place in places]
    refuse("These do not exist:", (str(path) for path in paths if not path.exists()))
    parts = [_listed(path, spec) for path in paths]
    items = list(itertools.chain.from_iterable(part.items for part in parts))
    if not items:
        raise InputError(f"There are no images in {', '.join(places)}.")
    return Images(items, lambda: itertools.chain.from_iterable(part.pictures() for part in parts))


def _listed(path: Path, spec: DataSpec) -> Images:
    if path.is_file() and path.suffix.lower() == ".parquet":
        return list_parquet([path], path.parent, spec, labelled=False)
    if path.is_file() and path.suffix.lower() in LABEL_FILES:
        return list_label_file(path, spec, labelled=False)
    files = image_files(path) if path.is_dir() else [path]
    return Images.of_files([Item(str(file), "") for file in files], files)
