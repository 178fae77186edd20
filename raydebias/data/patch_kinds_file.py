"""patch-kinds.json: the kinds of patch that an audit found, with a user's choice of which are the subject.

It holds the kinds themselves, so that the choice means the same after images or labels have changed.
"""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Base64Bytes, BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError

from raydebias.errors import InputError
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.patch_kinds import PatchKinds
from raydebias.models.weights import pack, unpack

MOST_BYTES = 2**23


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keep: list[int]
    backbone: str
    weights: str
    kinds: Base64Bytes


def as_record(kinds: PatchKinds, backbone: FrozenBackbone) -> dict[str, Any]:
    """`keep` lists the subject's kinds by the numbers on the audit's page, which start from 1."""
    return {
        "keep": (kinds.kept.nonzero().flatten() + 1).tolist(),
        "backbone": backbone.name,
        "weights": backbone.facts["weights"]["digest"],
        "kinds": base64.b64encode(pack(vars(kinds))).decode(),
    }


def read_kinds(path: str, backbone: FrozenBackbone) -> PatchKinds:
    try:
        stored = _File.model_validate(json.loads(file_bytes(path)))
        kinds = PatchKinds(**unpack(stored.kinds)[0])
    except ValidationError as error:
        first = error.errors()[0]
        raise _not_kinds(path, f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}") from None
    except (ValueError, TypeError, RecursionError, SafetensorError) as error:
        raise _not_kinds(path, str(error)) from None
    if stored.weights != backbone.facts["weights"]["digest"]:
        raise InputError(
            f"data.patch_kinds: {path} is for {stored.backbone} at the audit's image size, and this model has other "
            "weights. Run the audit again with this search's model and data settings."
        )
    count = len(kinds.kept)
    if not stored.keep or not set(stored.keep) <= set(range(1, count + 1)):
        raise InputError(f"data.patch_kinds: `keep` in {path} must list one or more of the numbers 1 to {count}.")
    return replace(kinds, kept=torch.tensor([number in stored.keep for number in range(1, count + 1)]))


def file_bytes(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"data.patch_kinds: cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise _not_kinds(path, f"it is over the limit of {MOST_BYTES // 2**20} MB")
    return data


def _not_kinds(path: str, reason: str) -> InputError:
    return InputError(f"data.patch_kinds: {path} is not as an audit's page saves it ({reason}). Save it there again.")
