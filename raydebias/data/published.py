"""The folder layouts in which BAR, PACS, DFA (with BFFHQ) and LfF publish their data."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raydebias.data.listing import Item, Listing, clean, refuse
from raydebias.data.pictures import Picture, image_files
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec

_BAR_NAME = r"(?P<label>[^\d_][^_]*)_\d+"
_PACS_STYLES = ("art_painting", "cartoon", "photo", "sketch")
_DFA_NAME = r".*_(?P<label>\d+)_(?P<bias>\d+)"


def _by_file_name(folder: Path, parts: list[tuple[Path, str]], pattern: str, form: str, *metrics: str) -> Listing:
    items, files, faults = [], [], []
    for part, split in parts:
        for path in image_files(part) if part.is_dir() else ():
            name = path.relative_to(folder).as_posix()
            if match := re.fullmatch(pattern, path.stem):
                items.append(Item(name, clean(match["label"]), split, match.groupdict().get("bias", "")))
                files.append(path)
            else:
                faults.append(name)
    refuse(f"These files in {folder} are not named {form}:", faults)
    return Listing.of_files(items, files, *metrics)


def is_bar(folder: Path) -> bool:
    flat = (folder / "test").is_dir() and (folder / "train").is_dir() and image_files(folder / "train")
    return bool(flat and all(path.parent.name == "train" and re.fullmatch(_BAR_NAME, path.stem) for path in flat))


def list_bar(folder: Path) -> Listing:
    return _by_file_name(folder, [(folder / split, split) for split in ("train", "test")], _BAR_NAME, "<class>_<n>")


def list_pacs(root: Path) -> Listing:
    """`<style>/<class>/…`, at most one folder below `root/pacs`. The style is the bias value."""
    places = (
        place for name in ("pacs", "PACS") for depth in ("", "*/") for place in root.glob(f"{name}/{depth}sketch")
    )
    if (found := next(places, None)) is None:
        raise InputError(
            f"pacs is not downloaded for you. Put its {', '.join(_PACS_STYLES)} in {root / 'pacs'}, or set data.root."
        )
    files = [
        path for style in _PACS_STYLES if (found.parent / style).is_dir() for path in image_files(found.parent / style)
    ]
    parts = [path.relative_to(found.parent).parts for path in files]
    items = [Item("/".join(names), clean(names[-2]), bias=names[0]) for names in parts]
    return Listing.of_files(items, files, "test_group_mean_accuracy", "test_worst_group_accuracy")


def dfa_ratios(folder: Path) -> dict[float, Path]:
    """The `<p>pct` folders, by the bias ratio of each."""
    matches = (re.fullmatch(r"(\d+(\.\d+)?)pct", path.parent.name) for path in sorted(folder.glob("*pct/align")))
    return {round(1 - float(match[1]) / 100, 6): folder / match[0] for match in matches if match}


def list_dfa(folder: Path, spec: DataSpec) -> Listing:
    ratios = dfa_ratios(folder)
    chosen = ratios.get(round(spec.bias_ratio, 6)) if len(ratios) > 1 else next(iter(ratios.values()))
    if chosen is None:
        raise InputError(f"data.bias_ratio: {folder} has {', '.join(map(str, ratios))}, not {spec.bias_ratio}.")
    # BFFHQ's top-level valid/ has no conflicting image to select on, so validation is cut from training.
    parts = [(chosen / "align", "train"), (chosen / "conflict", "train"), (chosen / "valid", "val")]
    metrics = ("test_conflicting_accuracy",) if (folder / "valid").is_dir() else ()
    return _by_file_name(folder, [*parts, (folder / "test", "test")], _DFA_NAME, "*_<label>_<bias>", *metrics)


def is_lff(folder: Path) -> bool:
    return (folder / "train" / "images.npy").exists()


def list_lff(folder: Path) -> Listing:
    items, arrays, files = [], [], []
    for part, split in (("train", "train"), ("valid", "test")):
        files += [folder / part / "images.npy", folder / part / "attrs.npy"]
        try:
            images, attributes = (np.load(path, mmap_mode="r") for path in files[-2:])
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{folder / part} needs images.npy and attrs.npy: {error}") from None
        if attributes.shape != (len(images), 2):
            raise InputError(f"{files[-1]} must hold a label and a bias value for each of {len(images)} images.")
        arrays.append(images)
        items += [
            Item(f"{part}/images.npy, row {row}", clean(label), split, clean(bias))
            for row, (label, bias) in enumerate(attributes.tolist())
        ]

    def pictures() -> Iterator[Picture]:
        for images in arrays:
            scale = 255 if images.dtype.kind == "f" and images.max() <= 1 else 1
            yield from (np.rint(image * scale).astype(np.uint8) for image in images)

    return Listing(items, pictures, files)
