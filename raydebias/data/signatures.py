"""The small likeness of a picture by which its near copies are found."""

import numpy as np
from PIL import Image

SIDE = 32
CHROMA_SIDE = 8
SIGNED_FROM = 2 * SIDE  # Pixels of this side or more give the same signature, to within a grey level or two.
SMALLEST_SIGNED = 16  # Smaller pictures are alike by chance. Their signature is blank, and matches none.
SIGNATURE_VERSION = 2  # Raise this whenever a picture would give another signature.
SIGNATURE = np.dtype([("grey", "u1", (SIDE, SIDE)), ("chroma", "u1", (2, CHROMA_SIDE, CHROMA_SIDE))])


def signature(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a whole picture's pixels (3, size, size)."""
    image = Image.merge("RGB", [Image.fromarray(channel) for channel in pixels])
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    chroma = np.asarray(small.reduce(SIDE // CHROMA_SIDE))[..., 1:]
    return np.asarray(small)[..., 0], chroma.transpose(2, 0, 1)
