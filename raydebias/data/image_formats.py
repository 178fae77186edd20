"""What Pillow leaves to its caller: a TIFF's pages, a photo's orientation, and values of over 8 bits."""

import contextlib
import itertools
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from raydebias.data.grey_levels import FLOATS, INTEGERS, Deep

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
