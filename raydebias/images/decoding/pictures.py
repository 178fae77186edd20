"""From an image file to upright RGB pixels: one way, for training and prediction alike."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from raydebias.images.decoding import dicom
from raydebias.images.decoding.formats import (
    Deep,
    Levels,
    camera_of,
    deep_kind,
    deep_values,
    over_full_range,
    page_frames,
    upright_turn,
)
from raydebias.store import layout

Picture = Path | bytes | np.ndarray
Crop = tuple[float, str]  # The share of the shorter side that is kept, and Pillow's filter by name.
_WHOLE: Crop = (1, "bilinear")
MAX_PIXELS = 150_000_000
with contextlib.suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
# Pillow knows these too, but they are documents, data, films and icons.
_NOT_PHOTOS = {"BUFR", "CUR", "EPS", "FLI", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
HEIC = (".heic", ".heif")
# Without their decoders, HEIC and AVIF are then reported as unreadable, and not passed over.
SUFFIXES = {*HEIC, ".avif"}
SUFFIXES |= {suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_PHOTOS}
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
THREADS = min(os.cpu_count() or 1, 16)
_HEAD_BYTES = dicom.SIGNATURE.stop
# A heat map says so in a text chunk, straight after the PNG's header.
HEAT_MAP_TEXT = ("Software", "raydebias heat map")
_HEAT_MAP_NAME = re.compile(r"\d+-[\w-]*\.png")
# The files by which an audit's or an evaluation's folder is known.
_PAGE_FOLDERS = ({layout.AUDIT, layout.AUDIT_SUMMARY}, {layout.EVALUATION_PAGE, layout.EVALUATION})


class Framing(NamedTuple):
    """How a picture becomes a square of 8 bits: squashed whole, or cropped at its centre."""

    size: int
    crop: Crop | None = None
    levels: Levels | None = None  # None reads deep pictures over their type's full range.
    page: int | None = 1  # None refuses a file that has several.

    @property
    def key(self) -> tuple[int | float | str, ...]:
        """All on which the pixels of the data's pictures depend."""
        parts = [self.size, *(self.crop or ())]
        parts += [f"{kind} {ends}" for kind, ends in self.levels or ()]
        if self.page not in (None, 1):
            parts.append(f"page {self.page}")
        return tuple(parts)

    @property
    def record(self) -> dict[str, Any]:
        """What a dataset and a model store of it, beside their shape."""
        levels = None if self.levels is None else dict(self.levels)
        return {"crop": self.crop, "grey_levels": levels, "page": self.page}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Framing":
        crop = record["crop"]
        levels = record["grey_levels"]
        if crop is not None:
            crop = tuple(crop)
        if levels is not None:
            levels = tuple((kind, tuple(ends) if ends else None) for kind, ends in levels.items())
        return cls(record["shape"][-1], crop, levels, record["page"])


class Contents(NamedTuple):
    """What a header says of how its file must be read."""

    pages: int = 1
    deep_kind: str = ""


def is_clutter(name: str) -> bool:
    return name.startswith(_CLUTTER)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or dicom.is_dicom_file(path)


def image_files(folder: Path, tolerant: bool = False) -> list[Path]:
    return list(filter(is_image, all_files(folder, tolerant)))


def images_among(files: list[Path], with_dicom: bool) -> list[Path]:
    """One file for each image."""
    images = list(filter(is_image, files))
    if with_dicom:
        return dicom.without_converted(images)
    return [path for path in images if not dicom.is_dicom_file(path)]


def all_files(folder: Path, tolerant: bool = False) -> list[Path]:
    """At any depth, in an order that no file system changes, and without what raydebias wrote among them.

    `tolerant` passes over folders that cannot be read.
    """
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=None if tolerant else _raise):
        is_below = Path(parent) != folder
        if is_below and layout.JOURNAL in names:  # A search's folder among the images.
            folders.clear()
            continue
        here = Path(parent).resolve()
        folders[:] = [
            name for name in folders if not is_clutter(name) and not here.is_relative_to((here / name).resolve())
        ]
        paths = [Path(parent, name) for name in names if not is_clutter(name)]
        if is_below and any(marks.issubset(names) for marks in _PAGE_FOLDERS):
            paths = list(filter(is_image, paths))  # Neither command writes an image, so any here are the user's.
        found += [path for path in paths if not is_heat_map(path)]
    return sorted(found, key=str)


def is_heat_map(path: Path) -> bool:
    if not _HEAT_MAP_NAME.fullmatch(path.name):
        return False
    try:
        return "\0".join(HEAT_MAP_TEXT).encode() in _head(path)
    except OSError:
        return False


def _raise(error: OSError) -> None:
    raise error


def file_stamp(path: Path) -> tuple[int, ...]:
    """What changes when a file does."""
    try:
        stat = path.stat()
    except (OSError, ValueError):  # Decoding names the file and its fault.
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def _head(picture: Picture) -> bytes:
    if isinstance(picture, Path):
        with picture.open("rb") as file:
            return file.read(_HEAD_BYTES)
    return picture[:_HEAD_BYTES] if isinstance(picture, bytes) else b""


def _check_size(image: Image.Image | dicom.Scan) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextlib.contextmanager
def _opened(picture: Picture, frame: int = 0) -> Iterator[Image.Image | dicom.Scan]:
    """Reads the header alone."""
    try:
        if isinstance(picture, np.ndarray):
            yield Image.fromarray(picture)
        elif dicom.is_dicom(_head(picture)):
            scan = dicom.Scan(picture)
            _check_size(scan)
            yield scan
        else:
            # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that is stored on its side.
            file = io.BytesIO(picture) if isinstance(picture, bytes) else picture.open("rb")
            with file, Image.open(file) as image:
                if frame:
                    image.seek(frame)
                _check_size(image)
                yield image
    except Image.DecompressionBombError:
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels") from None


def read_header(picture: Picture) -> tuple[int, int, str, str]:
    """Width, height, the file's format with its colour mode, and the camera's tags."""
    with _opened(picture) as image:
        if isinstance(image, dicom.Scan):
            return image.width, image.height, f"DCM {image.colours}", image.camera
        return image.width, image.height, f"{image.format or 'array'} {image.mode}", camera_of(image)


def page_size(picture: Picture, page: int | None) -> tuple[int, int]:
    with _opened(picture, _frame(picture, page)) as image:
        return image.width, image.height


def is_ordinary(picture: Picture) -> bool:
    """Whether its first bytes show a JPEG, or a PNG of 8 bits at most. Others need `read_contents`."""
    head = _head(picture)
    return head.startswith(b"\xff\xd8\xff") or (head.startswith(b"\x89PNG") and head[24:25] != b"\x10")


def read_contents(picture: Picture, page: int | None) -> Contents:
    if is_ordinary(picture):
        return Contents()
    frames = _page_frames(picture)
    with _opened(picture, _choose(frames, page or 1)) as image:
        kind = image.kind if isinstance(image, dicom.Scan) else deep_kind(image)
    return Contents(len(frames), kind)


def _page_frames(picture: Picture) -> Sequence[int]:
    head = _head(picture)
    if not head.startswith((b"II", b"MM")) and not dicom.is_dicom(head):
        return [0]
    with _opened(picture) as image:
        return range(image.pages) if isinstance(image, dicom.Scan) else page_frames(image)


def _choose(frames: Sequence[int], page: int | None) -> int:
    if len(frames) == 1:
        return 0
    if page is None:
        raise ValueError(f"it has {len(frames)} pages; choose one with --set data.page=N")
    if page > len(frames):
        raise ValueError(f"it has {len(frames)} pages, and data.page is {page}")
    return frames[page - 1]


def _frame(picture: Picture, page: int | None) -> int:
    return 0 if page == 1 else _choose(_page_frames(picture), page)


def read_deep(picture: Picture, page: int | None) -> Deep:
    """Of a picture whose contents have a deep kind."""
    frame = _frame(picture, page)
    with _opened(picture, frame) as image:
        deep = image.read(frame) if isinstance(image, dicom.Scan) else _deep_values(image, picture, frame)
    assert isinstance(deep, Deep)
    return deep


def _deep_values(image: Image.Image, picture: Picture, frame: int) -> Deep:
    return deep_values(image, lambda: _opened(picture, frame))


def load_picture(picture: Picture, framing: Framing) -> np.ndarray:
    """uint8 pixels (3, size, size)."""
    return framed(decode_picture(picture, framing), framing)


def framed(image: Image.Image, framing: Framing) -> np.ndarray:
    """A decoded picture's pixels. Without a crop the whole picture is kept, so other shapes are squashed."""
    share, resampling = framing.crop or _WHOLE
    box = None
    if framing.crop:
        width, height = image.size
        side = min(width, height) * share
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    square = image.resize((framing.size, framing.size), Image.Resampling[resampling.upper()], box)
    return np.asarray(square).transpose(2, 0, 1)


def decode_picture(picture: Picture, framing: Framing) -> Image.Image:
    """Whole, upright and in RGB, with at least twice the detail that the framing needs, where the file has it."""
    share, _ = framing.crop or _WHOLE
    least_side = round(2 * framing.size / share)
    frame = _frame(picture, framing.page)
    with _opened(picture, frame) as source:
        if isinstance(source, dicom.Scan):
            return _as_rgb(_scan_image(source, frame, framing.levels))
        source.draft(None, (least_side, least_side))  # A large JPEG then decodes at a fraction of its size.
        if framing.levels is not None and deep_kind(source):
            image = _as_rgb(_deep_values(source, picture, frame).as_image(framing.levels))
        else:
            source.load()
            image = _as_rgb(over_full_range(source))
        turn = upright_turn(source)
        return image if turn is None else image.transpose(turn)


def _scan_image(scan: dicom.Scan, frame: int, levels: Levels | None) -> Image.Image:
    if levels is None:
        levels = ((scan.kind, scan.full_range(frame)),)
    read = scan.read(frame)
    return read.as_image(levels) if isinstance(read, Deep) else read


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _unidentified(picture: Picture) -> str:
    suffix = picture.suffix.lower() if isinstance(picture, Path) else ""
    if suffix in HEIC and "HEIF" not in Image.OPEN:
        return "HEIC needs the heic extra: pip install 'raydebias[heic]'"
    if suffix in dicom.SUFFIXES:
        return "a damaged DICOM file (it has no DICOM header)"
    return "not an image in a format that Pillow reads"


def decode_into(
    pixels: np.ndarray, pictures: Sequence[Picture], framing: Framing, threads: int | None = None
) -> dict[int, str]:
    """Fill `pixels` (N, 3, size, size) in parallel, and return the fault of each row that stays unfilled."""

    def fill(row: int) -> None:
        pixels[row] = load_picture(pictures[row], framing)

    return read_each(pictures, fill, threads)


def read_each(pictures: Sequence[Picture], read: Callable[[int], None], threads: int | None = None) -> dict[int, str]:
    """Call `read` with each picture's row, in parallel, and return the fault of each row for which it fails."""
    faults: dict[int, str] = {}
    count = threads or THREADS

    def read_share(first: int) -> None:
        for row in range(first, len(pictures), count):
            try:
                read(row)
            except UnidentifiedImageError:
                faults[row] = _unidentified(pictures[row])
            except Exception as error:  # Decoders raise many kinds on damaged files.
                faults[row] = getattr(error, "strerror", None) or str(error)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(read_share, range(count)))
    return dict(sorted(faults.items()))
