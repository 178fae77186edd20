"""A saved model as one ONNX file."""

import importlib.util
import json
import logging
import warnings

import torch

from raydebias.errors import RunError
from raydebias.models.saved import SavedModel


def to_onnx(model: SavedModel) -> bytes:
    """`images` is any number of float RGB images in [0, 1], and `logits` follows the metadata's `classes`."""
    if not importlib.util.find_spec("onnxscript"):
        raise RunError("Exporting needs the onnx extra: pip install 'raydebias[onnx]'")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (torch.zeros(2, *model.input_shape),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    return program.model_proto.SerializeToString()
