"""Chooses how the pictures of a user's data become pixels."""

import contextlib
import itertools
from statistics import median

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing
from raydebias.data.pictures import Crop, Framing, open_picture

SIZE_SAMPLE = 200


def choose_framing(listing: Listing, spec: DataSpec, crop: Crop | None) -> Framing:
    return Framing(spec.image_size or natural_size(listing, spec), crop)


def natural_size(listing: Listing, spec: DataSpec) -> int:
    """The typical side of a sample spread over the data. Enlarging would add nothing."""
    sides = []
    for picture in itertools.islice(listing.pictures(), 0, None, max(len(listing.items) // SIZE_SAMPLE, 1)):
        with contextlib.suppress(Exception), open_picture(picture) as image:  # Decoding reports the faults.
            sides.append((image.width * image.height) ** 0.5)
    # Where sides vary, coarse steps keep a few new images from changing the size of all.
    step = 8 if len(set(sides)) > 1 and spec.split_rule == "hash" else 1
    return min(max(step * round(median(sides or [0]) / step), 8), spec.max_image_size)
