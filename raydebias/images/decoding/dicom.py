"""DICOM files, read through the dicom extra."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from raydebias.images.decoding.formats import SCANS, UNITLESS, WINDOWED, Deep, Range
from raydebias.store.cache import digest

SUFFIXES = (".dcm", ".dicom", ".ima")
SIGNATURE = slice(128, 132)
# Old files have no signature, and begin with one of the first tags of group 8.
_BARE_STARTS = tuple(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x16))
# An X-ray's values have no unit, and each detector fills its own number of bits.
_RADIOGRAPHS = ("CR", "DX", "IO", "MG", "PX", "RF", "RG", "XA")
ID_TAGS = ("PatientID", "StudyInstanceUID")
AIR = -1024  # In CT, anything lower is padding.


def is_dicom(head: bytes) -> bool:
    return head[SIGNATURE] == b"DICM" or head.startswith(_BARE_STARTS)


def is_dicom_file(path: Path) -> bool:
    """Scanners also write files with no extension, or named by a dotted number. DICOMDIR is their index."""
    if path.suffix and not path.suffix[1:].isdigit():
        return path.suffix.lower() in SUFFIXES
    if path.name.upper() == "DICOMDIR" or not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return False
    try:
        with path.open("rb") as file:
            return file.read(SIGNATURE.stop)[SIGNATURE] == b"DICM"
    except OSError:
        return False


def without_converted(images: list[Path]) -> list[Path]:
    """Leaves out a DICOM file that is there as a picture too, in a folder of the same name. Both would be one scan."""
    scans = set(filter(is_dicom_file, images))
    if not scans:
        return images
    pictures = (path for path in images if path not in scans and "mask" not in "/".join(path.parts[-3:]).lower())
    converted = {(path.parent.name, path.stem) for path in pictures}

    def is_converted(scan: Path) -> bool:
        return (scan.parent.name, scan.stem) in converted or (scan.parent.name, scan.name) in converted

    return [path for path in images if path not in scans or not is_converted(path)]


@functools.cache
def _pydicom() -> Any:
    try:
        import pydicom
    except ImportError:
        raise ValueError("DICOM needs the dicom extra: pip install 'raydebias[dicom]'") from None
    warnings.filterwarnings("ignore", module="pydicom")  # Few scanners write every tag by the standard.
    return pydicom


@contextlib.contextmanager
def _named_as_damaged() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The parser raises many kinds.
        reason = str(error).partition("\n")[0][:120]
        raise ValueError(f"a damaged DICOM file ({reason})") from error


def id_digests(path: Any) -> tuple[str, ...]:
    """Of a file's ID_TAGS. Empty for one that it lacks."""
    tags = _pydicom().dcmread(path, stop_before_pixels=True, specific_tags=ID_TAGS, force=True)
    return tuple(digest(str(tags[name].value)) if tags.get(name) else "" for name in ID_TAGS)


class Scan:
    """One file. Its pixels are read only when they are asked for."""

    def __init__(self, picture: Path | bytes) -> None:
        pydicom = _pydicom()
        source = io.BytesIO(picture) if isinstance(picture, bytes) else picture
        with _named_as_damaged():
            tags = pydicom.dcmread(source, defer_size=4096, force=True)
        self._tags = tags
        if "Rows" not in tags:
            raise ValueError("a DICOM file that is damaged, or holds no image")
        with _named_as_damaged():
            self.width = int(tags.Columns)
            self.height = int(tags.Rows)
            self.pages = int(tags.get("NumberOfFrames") or 1)
            self.colours = str(tags.PhotometricInterpretation)
            self.camera = f"{tags.get('Manufacturer') or ''} {tags.get('ManufacturerModelName') or ''}".strip()
            self._bits = int(tags.get("BitsStored") or tags.BitsAllocated)
            self._signed = bool(tags.get("PixelRepresentation"))
            self.kind = self._kind()

    def _kind(self) -> str:
        """Empty for an ordinary picture of 8 bits."""
        if self.colours == "PALETTE COLOR" or (self._bits == 8 and self._is_as_stored(0)):
            return ""
        if self._tags.get("Modality") in _RADIOGRAPHS:
            return f"{self._bits}-bit X-ray"
        if self._window(0):
            return WINDOWED
        return {"CT": "CT", "MR": UNITLESS, "PT": UNITLESS}.get(self._tags.get("Modality"), SCANS)

    def _of_frame(self, frame: int, sequence: str) -> Any:
        """The tags that hold a frame's rescale or window. A file of several frames may have them in a group."""
        shared = self._tags.get("SharedFunctionalGroupsSequence") or []
        own = list(self._tags.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
        return next((group.get(sequence)[0] for group in (*own, *shared) if group.get(sequence)), self._tags)

    def _window(self, frame: int) -> Range | None:
        """The first, where it has several."""
        tags = self._of_frame(frame, "FrameVOILUTSequence")
        if tags.get("WindowCenter") in (None, "") or not tags.get("WindowWidth"):
            return None
        centre, width = (float(np.ravel(value)[0]) for value in (tags.WindowCenter, tags.WindowWidth))
        return (centre - width / 2, centre + width / 2) if width > 0 else None

    def _rescale(self, frame: int) -> tuple[float, float]:
        tags = self._of_frame(frame, "PixelValueTransformationSequence")
        return float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept") or 0)

    def _is_as_stored(self, frame: int) -> bool:
        """Whether the values are unsigned integers that need no rescale."""
        is_float = "PixelData" not in self._tags
        has_table = bool(self._tags.get("ModalityLUTSequence"))
        return not (is_float or self._signed or has_table) and self._rescale(frame) == (1, 0)

    def full_range(self, frame: int) -> tuple[float, float]:
        """All that its bits can hold, rescaled."""
        slope, intercept = self._rescale(frame)
        lowest = -(2 ** (self._bits - 1)) if self._signed else 0
        ends = [value * slope + intercept for value in (lowest, lowest + 2**self._bits - 1)]
        return min(ends), max(ends)

    def read(self, frame: int) -> Deep | Image.Image:
        pydicom = _pydicom()
        self._check_decoder()
        with _named_as_damaged():
            stored = pydicom.pixels.pixel_array(self._tags, index=frame)
            inverted = self.colours == "MONOCHROME1"
            if self.colours == "PALETTE COLOR":
                colours = pydicom.pixels.apply_color_lut(stored, self._tags)
                if colours.max() > 255:
                    colours = colours >> 8
                return Image.fromarray(colours.astype(np.uint8))
            if not self.kind:
                values = 255 - stored if inverted else stored
                return Image.fromarray(values.astype(np.uint8))
            window = self._window(frame) if self.kind == WINDOWED else None
            if inverted and self._is_as_stored(frame):
                return Deep.white_at_zero(stored, self.kind, self._bits, window)
            return Deep(self._rescaled(stored, frame), self.kind, inverted, window=window)

    def _rescaled(self, stored: np.ndarray, frame: int) -> np.ndarray:
        if self._tags.get("ModalityLUTSequence"):
            return _pydicom().pixels.apply_modality_lut(stored, self._tags)
        slope, intercept = self._rescale(frame)
        values = stored * slope + intercept
        return np.maximum(values, AIR) if self._tags.get("Modality") == "CT" else values

    def _check_decoder(self) -> None:
        pydicom = _pydicom()
        meta = self._tags.file_meta
        if not meta.get("TransferSyntaxUID"):
            meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian  # The standard's default.
        syntax = meta.TransferSyntaxUID
        try:
            plugins = pydicom.pixels.get_decoder(syntax).available_plugins
        except NotImplementedError:
            raise ValueError(f"pydicom cannot decode its compression, {syntax.name}") from None
        if syntax == pydicom.uid.JPEGExtended12Bit and self._bits > 8 and "pylibjpeg" not in plugins:
            raise ValueError("JPEG of 12 bits needs a decoder: pip install pylibjpeg pylibjpeg-libjpeg")
        if syntax.is_compressed and not plugins:
            raise ValueError(f"its compression, {syntax.name}, needs a decoder: pip install python-gdcm")
