"""PACS: a folder for each style, and in it one for each class."""

from pathlib import Path

from raydebias.data.listing import Item, Listing, clean
from raydebias.data.pictures import image_files
from raydebias.errors import InputError

_PACS_STYLES = ("art_painting", "cartoon", "photo", "sketch")


def list_pacs(root: Path) -> Listing:
    """`<style>/<class>/…`, at most one folder below `root/pacs`. The style is the bias value."""
    folder = _styles_folder(root)
    files = []
    for style in _PACS_STYLES:
        if (folder / style).is_dir():
            files += image_files(folder / style)
    parts = [path.relative_to(folder).parts for path in files]
    items = [Item("/".join(names), clean(names[-2]), bias=names[0]) for names in parts]
    return Listing.of_files(items, files, "test_group_mean_accuracy", "test_worst_group_accuracy")


def _styles_folder(root: Path) -> Path:
    for pattern in ("pacs/sketch", "pacs/*/sketch", "PACS/sketch", "PACS/*/sketch"):
        found = next(root.glob(pattern), None)
        if found:
            return found.parent
    raise InputError(
        f"pacs is not downloaded for you. Put its {', '.join(_PACS_STYLES)} in {root / 'pacs'}, or set data.root."
    )
