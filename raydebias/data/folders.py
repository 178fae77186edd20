"""Class folders, with or without train/, val/ and test/ above them."""

from pathlib import Path

from raydebias.data.listing import SPLIT_NAMES, Item, Listing, clean
from raydebias.data.pictures import image_files
from raydebias.errors import InputError
from raydebias.progress import log


def list_class_folders(folder: Path) -> Listing:
    found = {path: path.relative_to(folder).parts for path in image_files(folder)}
    tops = {parts[0] for parts in found.values() if len(parts) > 1}
    # A folder of trains is a class: a training split holds folders, or stands beside other splits alone.
    nested = {parts[0] for parts in found.values() if len(parts) > 2}
    others = sorted(top for top in tops if top.casefold() not in SPLIT_NAMES)
    has_splits = any(SPLIT_NAMES.get(top.casefold()) == "train" for top in (nested if others else tops))
    if len(tops) == 1 and nested and not has_splits:
        return list_class_folders(folder / tops.pop())  # As an unpacked archive has it.
    if has_splits and others:
        raise InputError(f"{folder} has a training split, and beside it {', '.join(others)}, not val or test.")
    if has_splits and (flat := sorted(tops - nested)):
        raise InputError(f"{folder / flat[0]} has no class folders, so its images have no labels.")
    items, files, loose = [], [], []
    for path, parts in found.items():
        if len(parts) < 2 + has_splits:
            loose.append("/".join(parts))
        else:
            split = SPLIT_NAMES[parts[0].casefold()] if has_splits else ""
            items.append(Item("/".join(parts), clean(parts[has_splits]), split))
            files.append(path)
    if not items:
        raise InputError(f"{folder} has no class folders with images in them, no label file and no Parquet files.")
    if loose:
        log.warning("%d images lie outside the class folders and are left out, such as %s.", len(loose), loose[0])
    return Listing.of_files(items, files)
