"""A saved model as an ONNX file."""

import importlib.util
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.errors import RunError
from raydebias.models.saved import SavedModel

# The oldest that torch's exporter writes without converting, so the one that most runtimes read.
OPSET = 18
# An ONNX file cannot pass 2 GiB. This leaves room for the graph.
MOST_WEIGHT_BYTES = 2_000_000_000


def write_onnx(model: SavedModel, path: Path, check: Callable[[Path], object] | None = None) -> list[Path]:
    """Returns `path`, and the weights beside it of a model that is too large for one file. `check` may refuse those."""
    if not importlib.util.find_spec("onnxscript"):
        raise RunError("Exporting needs the onnx extra: pip install 'raydebias[onnx]'")
    import onnx_ir

    weights = None
    written = [path]
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_WEIGHT_BYTES:
        weights = path.with_name(f"{path.name}.data")
        written.append(weights)
        if check:
            check(weights)
    exported = _exported(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        onnx_ir.save(exported, Path(scratch, path.name), "protobuf", external_data=weights.name if weights else None)
        for file in reversed(written):  # The model comes last, so that it is whole once it is there.
            Path(scratch, file.name).replace(file)
    return written


class _Outputs(nn.Module):
    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(output for output in self.model.judge(images) if output is not None)


def _exported(model: SavedModel) -> Any:
    """`images` is any number of float RGB images in [0, 1], and `logits` follows the metadata's `classes`."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Outputs(model).eval(),
            (torch.zeros(2, *model.input_shape),),
            input_names=["images"],
            output_names=["logits", "unfamiliar"] if model.familiarity else ["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node has a stack trace, with this machine's paths.
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    program.model.metadata_props["preprocessing"] = json.dumps(model.preprocessing)
    return program.model
