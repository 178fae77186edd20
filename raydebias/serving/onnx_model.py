"""Runs an ONNX file: anyone's, or one that `export` wrote."""

import ast
import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import DataSpec
from raydebias.data.pictures import Framing
from raydebias.errors import InputError, RunError
from raydebias.serving.runnable import Outputs, Runnable, as_logits, failed, foreign_framing

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_BYTES = "tensor(uint8)"
_NEEDED = "one input: a batch of RGB images, as (N, 3, height, width) or (N, height, width, 3)"


def of_onnx(path: Path, classes: list[str] | None, size: tuple[int, int] | None, spec: DataSpec) -> Runnable:
    """On the CPU. `classes` and `size` are the user's, and must agree with what the file states."""
    session = _open(path)
    metadata = session.get_modelmeta().custom_metadata_map
    source = _input(session, path)
    colours_last = source.shape[1] != 3 and source.shape[3] == 3
    shape = _shape(source.shape[1:3] if colours_last else source.shape[2:], size, path)
    names = _classes(_stated(metadata, "classes") or _numbered_names(metadata), classes, path)
    outputs = [output.name for output in session.get_outputs()]
    of_floats = [output.name for output in session.get_outputs() if output.type in _TYPES]  # A label may come first.
    wanted = ["logits" if "logits" in outputs else (of_floats or outputs)[0]]
    preprocessing = _stated(metadata, "preprocessing")
    is_ours = isinstance(preprocessing, dict) and preprocessing.get("scale") == [0, 1] and "shape" in preprocessing
    if is_ours and "unfamiliar" in outputs:
        wanted.append("unfamiliar")

    def run(batch: np.ndarray) -> Outputs:
        try:
            scores, *flags = session.run(wanted, {source.name: batch})
        except Exception as error:  # ONNX Runtime's errors share no base.
            raise failed(path.name, batch.shape, error) from error
        return Outputs(as_logits(scores, len(batch), names, path.name), *map(torch.from_numpy, flags))

    def forward(images: Tensor) -> Outputs:
        if colours_last:
            images = images.permute(0, 2, 3, 1)
        if source.type == _BYTES:
            images = images.round()
        array = np.ascontiguousarray(images.numpy(), _TYPES.get(source.type, np.uint8))
        rows = source.shape[0] if _is_fixed(source.shape[0]) else len(array)
        # A model whose batch size is fixed gets its last batch filled up with repeats.
        parts = [run(np.resize(array[at : at + rows], (rows, *array.shape[1:]))) for at in range(0, len(array), rows)]
        logits = torch.cat([part.logits for part in parts])[: len(array)]
        flags = [part.unfamiliar for part in parts if part.unfamiliar is not None]
        return Outputs(logits, torch.cat(flags)[: len(array)] if flags else None)

    model = Runnable(str(path), names, foreign_framing(shape, spec), shape, forward)
    if colours_last:
        model = replace(model, layout="(N, {height}, {width}, 3)")
    if source.type == _BYTES:
        model = replace(model, scale="0..255", knows_scale=True)
    if is_ours:
        framing = Framing.from_record({"crop": None, "grey_levels": None, "page": 1} | preprocessing)
        model = replace(model, framing=framing._replace(page=spec.page or framing.page), knows_scale=True, is_ours=True)
    return model


def _open(path: Path) -> Any:
    if not importlib.util.find_spec("onnxruntime"):
        raise RunError("Running an ONNX file needs the onnx extra: pip install 'raydebias[onnx]'")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors reach the user as ours.
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # As above.
        raise InputError(f"{path} is not an ONNX model that ONNX Runtime can load: {str(error)[:300]}") from error


def _input(session: Any, path: Path) -> Any:
    inputs = session.get_inputs()
    source = inputs[0] if len(inputs) == 1 else None
    if source is None or len(source.shape) != 4 or (_is_fixed(source.shape[1]) and 3 not in source.shape[1::2]):
        taken = " and ".join(f"'{each.name}' of shape ({', '.join(map(str, each.shape))})" for each in inputs)
        raise InputError(
            f"{path} takes {taken or 'no input'}, and evaluate needs {_NEEDED}. "
            "Run the model yourself, and give evaluate a CSV of path,prediction."
        )
    if source.type not in (*_TYPES, _BYTES):
        raise InputError(f"{path} takes a {source.type}, and evaluate gives images as floats or bytes.")
    return source


def _is_fixed(length: Any) -> bool:
    return isinstance(length, int) and length > 0


def _shape(stated: list[Any], size: tuple[int, int] | None, path: Path) -> tuple[int, int]:
    if size is None:
        if not all(map(_is_fixed, stated)):
            raise InputError(f"{path} takes images of any size. Give the side that it trained at: --image-size 224")
        return stated[0], stated[1]
    if any(_is_fixed(own) and own != given for own, given in zip(stated, size, strict=True)):
        raise InputError(f"{path} takes images of shape {tuple(stated)}, and not {size}. Leave the image size out.")
    return size


def _stated(metadata: dict[str, str], key: str) -> Any:
    """None where the file has no such JSON. Another program may use the same key in its own way."""
    try:
        return json.loads(metadata.get(key, ""))
    except ValueError:
        return None


def _numbered_names(metadata: dict[str, str]) -> list[Any] | None:
    """Ultralytics writes its classes as the text of a Python dict."""
    try:
        names = ast.literal_eval(metadata.get("names", ""))
        return [names[number] for number in range(len(names))]
    except (ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError):
        return None


def _classes(stated: Any, given: list[str] | None, path: Path) -> list[str]:
    if not isinstance(stated, list) or not all(isinstance(name, str) for name in stated):
        if given is None:
            raise InputError(
                f"{path} names no classes. Give them in the order of its outputs: --classes a,b,c\n"
                "Most training programs number the classes in alphabetical order."
            )
        return given
    if given not in (None, stated):
        raise InputError(f"{path} names its own classes: {', '.join(stated)[:300]}. Leave --classes out.")
    return stated
