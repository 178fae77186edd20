"""From an image file to upright RGB pixels: one way, for training and prediction alike."""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from raydebias.store import layout

Picture = Path | bytes | np.ndarray
Crop = tuple[float, str]  # The share of the shorter side that is kept, and Pillow's filter by name.
MAX_PIXELS = 150_000_000
with contextlib.suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
# Pillow knows these too, but they are documents, data, films and icons.
_NOT_PHOTOS = {"BUFR", "CUR", "EPS", "FLI", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
HEIC = (".heic", ".heif")
# Without their decoders, HEIC and AVIF are then reported as unreadable, and not passed over.
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_PHOTOS} | {
    *HEIC,
    ".avif",
}
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
_THREADS = min(os.cpu_count() or 1, 16)


class Framing(NamedTuple):
    """How a picture becomes a square: squashed whole, or cropped at its centre."""

    size: int
    crop: Crop | None = None

    @property
    def key(self) -> tuple[int | float | str, ...]:
        return self.size, *(self.crop or ())

    @property
    def record(self) -> dict[str, Any]:
        """What a dataset and a model store of it, beside their shape."""
        return {"crop": self.crop} if self.crop else {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Framing":
        crop = record.get("crop")
        return cls(record["shape"][-1], crop and tuple(crop))


def is_clutter(name: str) -> bool:
    return name.startswith(_CLUTTER)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def image_files(folder: Path, tolerant: bool = False) -> list[Path]:
    return list(filter(is_image, all_files(folder, tolerant)))


def all_files(folder: Path, tolerant: bool = False) -> list[Path]:
    """At any depth, in an order that no file system changes. `tolerant` passes over folders that cannot be read."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=None if tolerant else _raise):
        if layout.JOURNAL in names and Path(parent) != folder:  # A search's folder among the images.
            folders.clear()
            continue
        here = Path(parent).resolve()
        folders[:] = [
            name for name in folders if not is_clutter(name) and not here.is_relative_to((here / name).resolve())
        ]
        found += [Path(parent, name) for name in names if not is_clutter(name)]
    return sorted(found, key=str)


def _raise(error: OSError) -> None:
    raise error


def file_stamp(path: Path) -> tuple[int, ...]:
    """What changes when a file does."""
    try:
        stat = path.stat()
    except (OSError, ValueError):  # Decoding names the file and its fault.
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def open_picture(picture: Picture) -> Image.Image:
    """Reads the header alone."""
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    try:
        image = Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture)
        if image.width * image.height <= MAX_PIXELS:
            return image
        image.close()
    except Image.DecompressionBombError:
        pass
    raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")


def read_header(picture: Picture) -> tuple[int, int, str, str]:
    """Width, height, the file's format with its colour mode, and the camera's tags."""
    with open_picture(picture) as image:
        tags = Image.Image.getexif(image)  # PNG's own method would decode the whole file to look further.
        camera = " ".join(str(tags.get(tag, "")).strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model))
        return image.width, image.height, f"{image.format or 'array'} {image.mode}", camera.strip()


def load_picture(picture: Picture, framing: Framing) -> np.ndarray:
    """uint8 pixels (3, size, size). Without a crop the whole picture is kept, so other shapes are squashed."""
    size = framing.size
    crop = framing.crop
    share, resampling = crop or (1, "bilinear")
    with open_picture(picture) as image:
        image.draft(None, (round(2 * size / share),) * 2)  # A large JPEG then decodes at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        (width, height), side = image.size, min(image.size) * share
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2) if crop else None
        square = _as_rgb(image).resize((size, size), Image.Resampling[resampling.upper()], box)
    return np.asarray(square).transpose(2, 0, 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if values.min() < 0 or values.max() > top:
            raise ValueError(f"its values lie outside 0 to {top}; save it with 8 or 16 bits")
        image = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_into(
    pixels: np.ndarray, pictures: Sequence[Picture], framing: Framing, threads: int | None = None
) -> dict[int, str]:
    """Fill `pixels` (N, 3, size, size) in parallel, and return the fault of each row that stays unfilled."""
    faults: dict[int, str] = {}

    def decode(part: list[tuple[int, Picture]]) -> None:
        for row, picture in part:
            try:
                pixels[row] = load_picture(picture, framing)
            except UnidentifiedImageError:
                heic = isinstance(picture, Path) and picture.suffix.lower() in HEIC and "HEIF" not in Image.OPEN
                needed = "HEIC needs the heic extra: pip install 'raydebias[heic]'"
                faults[row] = needed if heic else "not an image in a format that Pillow reads"
            except Exception as error:  # Decoders raise many kinds on damaged files.
                faults[row] = getattr(error, "strerror", None) or str(error)

    numbered, count = list(enumerate(pictures)), threads or _THREADS
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(decode, (numbered[start::count] for start in range(count))))
    return dict(sorted(faults.items()))
