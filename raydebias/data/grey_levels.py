"""Pictures of over 8 bits: the range of values that becomes black to white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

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
