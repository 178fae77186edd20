"""What Pillow leaves to its caller: values of over 8 bits, a TIFF's pages, and a photo's orientation."""

import contextlib
import itertools
import math
import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

Range = tuple[float, float]
# A range for each kind of deep picture. One that has none is read over its own.
Levels = tuple[tuple[str, Range | None], ...]

INTEGERS = "integer"
FLOATS = "floating-point"
SCANS = "DICOM"  # Its range also serves any scan whose own kind is not listed.
WINDOWED = "windowed DICOM"
UNITLESS = "MR or PET"  # Their values differ from scan to scan, so each is read over its own.
EVERY_KIND = "all"  # The range that a user gave.
# This share of the pictures may pass each end of the range, so that a few odd ones do not move it.
ODD_SHARE = 0.1
# Values that would fill less of the usual range than this get a range around themselves.
LEAST_FILL = 1 / 16
# A picture whose own range is this many times as wide is on another scale, such as 16 bits among 12.
OTHER_SCALE = 4
BRIGHTEST_SHARE = 0.002  # Of an MR or PET scan's pixels, so that a vessel or a bladder does not darken the rest.
COMMON_BITS = (8, 10, 12, 14, 16)
# What instruments write for a stuck pixel or for no reading.
MARKERS = (65535, -32768, -9999)
LARGEST_READING = 1e30
Tag = ExifTags.Base
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_REDUCED_OR_MASK = 0b101  # In NewSubfileType.
_LARGEST_PREVIEW = 0.55  # Of the first page's sides. A pyramid halves them, rounding up.
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Pillow reads 16 bits with white at zero in the other byte order only.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


@dataclass(frozen=True)
class Deep:
    """A picture's values, of shape (H, W) or (H, W, 3)."""

    values: np.ndarray
    kind: str
    inverted: bool = False  # The low end of the range is white.
    alpha: Image.Image | None = None
    window: Range | None = None  # The range at which its file says to show it.

    @classmethod
    def white_at_zero(cls, values: np.ndarray, kind: str, bits: int, window: Range | None = None) -> "Deep":
        """Of unsigned integers. A 16-bit file that leaves its top bits empty does not say where black is."""
        if bits >= 16 and np.median(values) < 2 ** (bits - 2):
            return cls(values, kind, inverted=True, window=window)
        top = 2**bits - 1
        return cls(top - values, kind, window=window and (top - window[1], top - window[0]))

    def extremes(self) -> Range:
        """The lowest and the highest reading, or NaN where it has none."""
        values = self.values.ravel()
        if values.dtype.kind == "f":
            values = values[np.abs(values) < LARGEST_READING]
        readings = values[~np.isin(values, MARKERS)]
        if readings.size and readings.min() < readings.max():  # Or it is a mask, and the marker is its white.
            values = readings
        return (float(values.min()), float(values.max())) if values.size else (math.nan, math.nan)

    def as_image(self, levels: Levels) -> Image.Image:
        """In 8 bits. Values outside the range are clipped, and a gap is black."""
        low, high = self._range(levels)
        with np.errstate(over="ignore", invalid="ignore"):
            grey = (self.values.astype(np.result_type(self.values, np.float32)) - low) * (255 / (high - low))
        if self.inverted:
            grey = 255 - grey
        image = Image.fromarray(np.rint(np.nan_to_num(grey, copy=False).clip(0, 255)).astype(np.uint8))
        if self.alpha:
            image.putalpha(self.alpha)
        return image

    def _range(self, levels: Levels) -> Range:
        ranges = dict(levels)
        given = ranges.get(EVERY_KIND)
        if given:
            return given
        shared = ranges.get(self.kind, ranges.get(SCANS) if self.kind in ("CT", WINDOWED, UNITLESS) else None)
        if shared and np.mean((self.values < shared[0]) | (self.values > shared[1])) <= 0.5:
            return shared
        own = self._own_range()
        if shared and own[1] - own[0] < OTHER_SCALE * (shared[1] - shared[0]):
            return shared
        return own

    def _own_range(self) -> Range:
        """One picture says little of its scale, so it gets a common one wherever it fits."""
        if self.window:
            return self.window
        low, high = self.extremes()
        if self.kind == UNITLESS and low < high:
            white = float(np.quantile(self.values[self.values <= high], 1 - BRIGHTEST_SHARE))
            return low, white if white > low else high
        tops = (1,) if self.kind == FLOATS else (2**bits - 1 for bits in COMMON_BITS)
        for top in tops:
            if low >= 0 and high <= top:
                return 0, top
        return common_range(self.kind, [(low, high)])


def common_range(kind: str, extremes: Sequence[Range]) -> Range:
    """A round range for pictures with these extremes: that of a number of bits, where they fill enough of it."""
    known = np.array([pair for pair in extremes if not math.isnan(pair[0])] or [(0, 0)])
    low = float(np.quantile(known[:, 0], ODD_SHARE, method="lower"))
    high = float(np.quantile(known[:, 1], 1 - ODD_SHARE, method="higher"))
    if low == high:  # Most are blank, so the few others say what is white.
        low = float(known.min())
        high = float(known.max())
    top = _usual_top(kind, high)
    if top and low >= 0 and (low == high or high - low >= LEAST_FILL * top):
        return 0, top
    span = high - low or abs(high)
    step = 2.0 ** (math.ceil(math.log2(span)) - 2)
    start = math.floor(low / step) * step
    return start, max(math.ceil(high / step) * step, start + step)


def _usual_top(kind: str, high: float) -> int | None:
    if kind != FLOATS:
        if high >= 2**16:
            return None
        bits = max(math.ceil(high).bit_length(), 8)
        return 2**bits - 1
    if high <= 1:
        return 1
    return 255 if 128 <= high <= 255 else None


def over_full_range(image: Image.Image) -> Image.Image:
    """`data.grey_levels: full`. Stored studies and models rely on exactly these pixels."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if values.min() < 0 or values.max() > top:
        raise ValueError(f"its values lie outside 0 to {top}; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


def page_frames(image: Image.Image) -> list[int]:
    """The frames that are pages. Previews, pyramids and masks are not, nor the later frames of other formats."""
    frames = [0]
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or not image.is_animated:
        return frames
    width, height = image.size
    with contextlib.suppress(Exception):  # The last frame, or a damaged one, ends the file.
        for frame in itertools.count(1):
            image.seek(frame)
            is_small = image.width <= _LARGEST_PREVIEW * width and image.height <= _LARGEST_PREVIEW * height
            if not is_small and not image.tag_v2.get(Tag.NewSubfileType, 0) & _REDUCED_OR_MASK:
                frames.append(frame)
    return frames


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Of a loaded image. Pillow's exif_transpose also writes the tags again, and fails where one has the wrong type."""
    try:
        orientation = image.getexif().get(Tag.Orientation, 1)
        if isinstance(orientation, tuple | bytes):
            orientation = orientation[0]
        return _TURNS.get(int(orientation))
    except Exception:  # Damaged tags leave the pixels whole.
        return None


def camera_of(image: Image.Image) -> str:
    try:
        tags = Image.Image.getexif(image)  # PNG's own method would decode the whole file to look further.
        return " ".join(str(tags.get(tag, "")).strip("\0 ") for tag in (Tag.Make, Tag.Model)).strip()
    except Exception:  # As above.
        return ""


def deep_kind(image: Any) -> str:
    """Of an image that is not yet loaded. Empty where it has 8 bits or fewer."""
    if image.mode == "F":
        return FLOATS
    if image.mode.startswith("I"):
        return INTEGERS
    if image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA"):
        return INTEGERS if _raw_mode(image, image.tile[0]).partition(";")[2].startswith("16") else ""
    return ""


def deep_values(image: Image.Image, open_again: Callable[[], contextlib.AbstractContextManager[Any]]) -> Deep:
    """Of an image that has a `deep_kind`."""
    kind = deep_kind(image)
    if image.mode in ("RGB", "RGBA"):
        return _deep_colours(image, open_again)
    tags = dict(getattr(image, "tag_v2", {}))
    values = np.asarray(image)
    is_unsigned = bool(tags) and tags.get(Tag.SampleFormat, (1,))[0] == 1
    if is_unsigned and values.dtype == np.int32:
        values = values.view(np.uint32)
    if tags.get(Tag.PhotometricInterpretation) != 0:
        return Deep(values, kind)
    if is_unsigned:
        return Deep.white_at_zero(values, kind, tags[Tag.BitsPerSample][0])
    return Deep(values, kind, inverted=True)


def _deep_colours(image: Any, open_again: Callable[[], contextlib.AbstractContextManager[Any]]) -> Deep:
    """Pillow keeps the high byte of each value. Told the other byte order, it keeps the low one."""
    if getattr(image, "use_load_libtiff", False) and image.tag_v2.get(Tag.PlanarConfiguration) == 2:
        raise ValueError("a compressed 16-bit TIFF with a plane for each colour; save it uncompressed, or as PNG")
    if _raw_mode(image, image.tile[0]) == "LA;16B":
        parts = _decoded_as(image, lambda mode: "RGBA")
        return Deep(parts[..., 0] * np.uint16(256) + parts[..., 1], INTEGERS, alpha=Image.fromarray(parts[..., 2]))
    high = _decoded_as(image, lambda mode: mode)
    with open_again() as again:
        low = _decoded_as(again, lambda mode: mode[:-1] + _OTHER_BYTE[mode[-1]])
    alpha = image.getchannel("A") if image.mode == "RGBA" else None
    return Deep(high[..., :3] * np.uint16(256) + low[..., :3], INTEGERS, alpha=alpha)


def _raw_mode(image: Any, tile: Any) -> str:
    """How a tile's bytes are laid out. For a TIFF with a plane for each colour, Pillow's own omits the depth."""
    mode = tile.args if isinstance(tile.args, str) else tile.args[0]
    if len(mode) == 1 and image.format == "TIFF" and image.tag_v2[Tag.BitsPerSample][0] == 16:
        return mode + (";16B" if image.tag_v2.prefix == TiffImagePlugin.MM else ";16L")
    return mode


def _decoded_as(image: Any, change: Callable[[str], str]) -> np.ndarray:
    tiles = []
    for tile in image.tile:
        mode = change(_raw_mode(image, tile))
        args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
        tiles.append(tile._replace(args=args))
    image.tile = tiles
    return np.asarray(image)


def deep_png(values: np.ndarray) -> bytes:
    """A file of uint16 values (H, W, C) with 1, 3 or 4 channels. Pillow writes no colour at 16 bits."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    file = b"\x89PNG\r\n\x1a\n"
    for name, data in ((b"IHDR", header), (b"IDAT", zlib.compress(rows, 1)), (b"IEND", b"")):
        file += struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
    return file
