"""The layouts in which benchmarks are published: BAR, DFA's folders with BFFHQ, LfF's arrays, and PACS."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import Picture, image_files
from raydebias.images.table import Images, Item, clean, refuse

_BAR_NAME = r"(?P<label>[^\d_][^_]*)_\d+"
_DFA_NAME = r".*_(?P<label>\d+)_(?P<bias>\d+)"
_PACS_STYLES = ("art_painting", "cartoon", "photo", "sketch")


def by_file_name(folder: Path, parts: list[tuple[Path, str]], pattern: str, form: str, *metrics: str) -> Images:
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
    return replace(Images.of_files(items, files, *metrics), published=True)


def is_bar(folder: Path) -> bool:
    if not (folder / "test").is_dir() or not (folder / "train").is_dir():
        return False
    files = image_files(folder / "train")
    return bool(files) and all(path.parent.name == "train" and re.fullmatch(_BAR_NAME, path.stem) for path in files)


def list_bar(folder: Path) -> Images:
    return by_file_name(folder, [(folder / split, split) for split in ("train", "test")], _BAR_NAME, "<class>_<n>")


def dfa_ratios(folder: Path) -> dict[float, Path]:
    """The `<p>pct` folders, by the bias ratio of each."""
    ratios = {}
    for path in sorted(folder.glob("*pct/align")):
        match = re.fullmatch(r"(\d+(\.\d+)?)pct", path.parent.name)
        if match:
            ratio = round(1 - float(match[1]) / 100, 6)
            ratios[ratio] = path.parent
    return ratios


def list_dfa(folder: Path, spec: DataSpec) -> Images:
    ratios = dfa_ratios(folder)
    chosen = ratios.get(round(spec.bias_ratio, 6)) if len(ratios) > 1 else next(iter(ratios.values()))
    if chosen is None:
        raise InputError(f"data.bias_ratio: {folder} has {', '.join(map(str, ratios))}, not {spec.bias_ratio}.")
    # BFFHQ's top-level valid/ has no conflict to select on, so validation is cut from training.
    parts = [(chosen / "align", "train"), (chosen / "conflict", "train"), (chosen / "valid", "val")]
    metrics = ("test_conflicting_accuracy",) if (folder / "valid").is_dir() else ()
    return by_file_name(folder, [*parts, (folder / "test", "test")], _DFA_NAME, "*_<label>_<bias>", *metrics)


def is_lff(folder: Path) -> bool:
    return (folder / "train" / "images.npy").exists()


def list_lff(folder: Path) -> Images:
    items = []
    arrays = []
    files = []
    for part, split in (("train", "train"), ("valid", "test")):
        images_file = folder / part / "images.npy"
        attributes_file = folder / part / "attrs.npy"
        files += [images_file, attributes_file]
        try:
            images = np.load(images_file, mmap_mode="r")
            attributes = np.load(attributes_file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{folder / part} needs images.npy and attrs.npy: {error}") from None
        if attributes.shape != (len(images), 2):
            raise InputError(f"{attributes_file} must hold a label and a bias value for each of {len(images)} images.")
        arrays.append(images)
        items += [
            Item(f"{part}/images.npy, row {row}", clean(label), split, clean(bias))
            for row, (label, bias) in enumerate(attributes.tolist())
        ]

    def pictures() -> Iterator[Picture]:
        for images in arrays:
            scale = 255 if images.dtype.kind == "f" and images.max() <= 1 else 1
            yield from (np.rint(image * scale).astype(np.uint8) for image in images)

    return Images(items, pictures, files)


def list_pacs(root: Path) -> Images:
    """`<style>/<class>/…`, at most one folder below `root/pacs`. The style is the bias value."""
    folder = _styles_folder(root)
    files = []
    for style in _PACS_STYLES:
        if (folder / style).is_dir():
            files += image_files(folder / style)
    parts = [path.relative_to(folder).parts for path in files]
    items = [Item("/".join(names), clean(names[-2]), bias=names[0]) for names in parts]
    return Images.of_files(items, files, "test_group_mean_accuracy", "test_worst_group_accuracy")


def _styles_folder(root: Path) -> Path:
    for pattern in ("pacs/sketch", "pacs/*/sketch", "PACS/sketch", "PACS/*/sketch"):
        found = next(root.glob(pattern), None)
        if found:
            return found.parent
    raise InputError(
        f"pacs is not downloaded for you. Put its {', '.join(_PACS_STYLES)} in {root / 'pacs'}, or set data.root."
    )
