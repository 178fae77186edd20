"""For layouts that write the label into each file's name."""

import re
from dataclasses import replace
from pathlib import Path

from raydebias.data.listing import Item, Listing, clean, refuse
from raydebias.data.pictures import image_files


def by_file_name(folder: Path, parts: list[tuple[Path, str]], pattern: str, form: str, *metrics: str) -> Listing:
    items = []
    files = []
    faults = []
    for part, split in parts:
        if not part.is_dir():
            continue
        for path in image_files(part):
            name = path.relative_to(folder).as_posix()
            match = re.fullmatch(pattern, path.stem)
            if match:
                items.append(Item(name, clean(match["label"]), split, match.groupdict().get("bias", "")))
                files.append(path)
            else:
                faults.append(name)
    refuse(f"These files in {folder} are not named {form}:", faults)
    return replace(Listing.of_files(items, files, *metrics), published=True)
