"""Tensors and a JSON record in one safetensors file, which loads without running code."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raydebias.store.records import RECORD


def pack(tensors: Mapping[str, Tensor], record: Any = None) -> bytes:
    plain = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    if record is not None:
        plain[RECORD] = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
    return safetensors.torch.save(plain)


def unpack(data: bytes) -> tuple[dict[str, Tensor], Any]:
    tensors = safetensors.torch.load(data)
    record = tensors.pop(RECORD, None)
    if record is None:
        return tensors, None
    return tensors, json.loads(record.numpy().tobytes())


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}
