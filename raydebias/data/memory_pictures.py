"""A picture that a Python program holds, as the bytes of a file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from raydebias.data.image_formats import deep_png, upright_turn
from raydebias.errors import InputError


def is_hub_picture(cell: Any) -> bool:
    """Hugging Face's form, which has the file's bytes or else its path."""
    return isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}


def as_file(image: Any, index: int) -> bytes:
    """Files are kept as they are, with their depth and their tags."""
    if isinstance(image, bytes):
        return image
    if not is_hub_picture(image):
        return as_png(image, index)
    if image["bytes"] or not image["path"]:
        return image["bytes"] or b""
    try:
        if "://" not in image["path"]:
            return Path(image["path"]).read_bytes()
        import datasets

        return as_png(datasets.Image().decode_example(image), index)  # In an archive, or streamed.
    except OSError as error:
        raise InputError(f"Image {index}, {image['path']}, cannot be read: {error.strerror or error}.") from error


def as_png(image: Any, index: int) -> bytes:
    """From a Pillow image, or an array of shape (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        if image.is_floating_point():
            image = image.float()
    if not isinstance(image, Image.Image):
        return _array_as_png(np.asarray(image), index)
    image.load()
    turn = upright_turn(image)
    image = image.copy() if turn is None else image.transpose(turn)
    if image.mode in ("F", "I"):
        return _array_as_png(np.asarray(image), index)
    if image.mode in ("CMYK", "YCbCr", "HSV"):
        image = image.convert("RGB")
    return _png(image)


def _png(image: Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "png", compress_level=1)
    return data.getvalue()


def _array_as_png(array: np.ndarray, index: int) -> bytes:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if (
        array.dtype.kind not in "buif"
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(
            f"Image {index} must be a Pillow image, or numbers of shape (H, W), (H, W, C) or (C, H, W) "
            f"with 1, 3 or 4 channels. It is {array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "u" and array.itemsize == 2:  # Their range is chosen as that of files is.
        return deep_png(np.atleast_3d(array))
    top = 1 if array.dtype.kind in "bf" else 255
    if not (array.min() >= -1e-4 and array.max() <= top + 1e-4):
        raise InputError(
            f"Image {index} has {array.dtype} values from {array.min():.3g} to {array.max():.3g}. Give whole numbers "
            "from 0 to 255, uint16, or floats from 0 to 1, and do not normalise them: the model does. "
            "Other values, such as a scanner's, can be given as TIFF or DICOM files."
        )
    pixels = np.rint(array * (255 / top)).astype(np.uint8)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    return _png(Image.fromarray(pixels))
