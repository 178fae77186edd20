"""Opens whatever `evaluate` is given as its model, an ONNX file among them."""

import ast
import importlib.util
import json
import numbers
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError, RunError, suggest
from raydebias.evaluating.prediction_file import PredictionFile
from raydebias.images.decoding.pictures import Framing
from raydebias.images.readers import tables
from raydebias.images.table import clean
from raydebias.models.saved import SavedModel, load_model
from raydebias.serving.runnable import (
    SCALES,
    Outputs,
    Runnable,
    as_logits,
    failed,
    foreign_framing,
    of_callable,
    of_saved,
)
from raydebias.store import layout

LARGEST_SIDE = 2048
_KINDS = "a model's folder, an ONNX file, a CSV of path,prediction, or in Python a callable"
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_BYTES = "tensor(uint8)"
_NEEDED = "one input: a batch of RGB images, as (N, 3, height, width) or (N, height, width, 3)"


def open_model(
    model: Any,
    spec: DataSpec,
    device: str,
    classes: Any = None,
    image_size: Any = None,
    scale: str | None = None,
    column: str | None = None,
) -> Runnable | PredictionFile:
    """An option that the model has no use for is refused, or the user would think that it had acted."""
    names = _classes(classes)
    size = _size(image_size)
    if scale is not None and scale not in SCALES:
        raise InputError(f"'{scale}' is no scale. {suggest(scale, SCALES)}")
    is_path = isinstance(model, str | os.PathLike)
    if column and not (is_path and Path(model).suffix.lower() in tables.SUFFIXES):
        raise InputError("Only a table of predictions has a prediction column. Leave it out.")
    if is_path:
        path = Path(model).expanduser()
        suffix = path.suffix.lower()
        if suffix in tables.SUFFIXES and not path.is_dir():
            if size or scale:
                raise InputError(f"{path} holds predictions, so no image is fed to it. Leave the size and scale out.")
            return PredictionFile(path.absolute(), names, column)
        if suffix == ".onnx" and not path.is_dir():
            if not path.exists():
                raise InputError(f"{path} does not exist.")
            return _scaled(of_onnx(path.absolute(), names, size, spec), scale)
        if path.is_file() and path.name not in (layout.MODEL_CARD, layout.WEIGHTS):
            raise InputError(f"{path} is not a model that evaluate can run. It takes {_KINDS}.")
        model = load_model(model)
    if isinstance(model, SavedModel):
        if names not in (None, model.classes) or size not in (None, model.input_shape[1:]):
            raise InputError("This model knows its own classes and image size. Leave them out.")
        return _scaled(of_saved(model, device, spec.page), scale)
    if not callable(model):
        raise InputError(f"model is {_KINDS}, not {type(model).__name__}.")
    if names is None or size is None:
        raise InputError("A callable needs classes=[...], in the order of its outputs, and image_size=, in pixels.")
    return _scaled(of_callable(model, names, size, spec), scale)


def _scaled(model: Runnable, scale: str | None) -> Runnable:
    if model.knows_scale and scale not in (None, model.scale):
        raise InputError(f"{model.name} takes values {SCALES[model.scale].about}. Leave the scale out.")
    return replace(model, scale=scale, told_scale=True) if scale else model


def _classes(given: Any) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str):
        given = given.split(",")
    if not isinstance(given, Iterable) or isinstance(given, set | frozenset | dict):
        raise InputError(f"classes is a list of names, in the order of the outputs, not {type(given).__name__}.")
    names = [clean(name) for name in given]
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise InputError(f"The classes are two or more different names, as in a,b,c. Given: {','.join(names)[:200]}")
    return names


def _size(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    sides = list(given) if isinstance(given, tuple | list) else [given, given]
    fits = [isinstance(side, numbers.Integral) and 1 < int(side) <= LARGEST_SIDE for side in sides]
    if fits != [True, True]:
        raise InputError(f"The image size is a side of 2 to {LARGEST_SIDE:,} pixels, or (height, width), not {given}.")
    return int(sides[0]), int(sides[1])


def of_onnx(path: Path, classes: list[str] | None, size: tuple[int, int] | None, spec: DataSpec) -> Runnable:
    """On the CPU. `classes` and `size` are the user's, and must agree with what the file states."""
    session = _open(path)
    metadata = session.get_modelmeta().custom_metadata_map
    source = _input(session, path)
    colours_last = source.shape[1] != 3 and source.shape[3] == 3
    shape = _shape(source.shape[1:3] if colours_last else source.shape[2:], size, path)
    names = _file_classes(_stated(metadata, "classes") or _numbered_names(metadata), classes, path)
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


def _file_classes(stated: Any, given: list[str] | None, path: Path) -> list[str]:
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
