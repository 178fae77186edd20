"""The base of the records in an output folder, and how one is stored beside arrays."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict

RECORD = "__record__"  # In a safetensors file, the array that holds JSON.


class Stored(BaseModel):
    """Keys that no field names are kept, and a field that was never set is not written."""

    model_config = ConfigDict(extra="allow")

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


def unpack_arrays(data: bytes | None) -> tuple[dict[str, np.ndarray], Any] | None:
    """A safetensors file's arrays and record, without torch. None where the file is missing or damaged."""
    try:
        arrays = safetensors.numpy.load(data or b"")
    except safetensors.SafetensorError:
        return None
    record = json.loads(arrays.pop(RECORD).tobytes())
    return arrays, record
