"""Opens whatever `evaluate` is given as its model."""

import numbers
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from raydebias.config.sections import DataSpec
from raydebias.data.listing import clean
from raydebias.data.readers import tables
from raydebias.errors import InputError, suggest
from raydebias.models.saved import SavedModel, load_model
from raydebias.serving.onnx_model import of_onnx
from raydebias.serving.prediction_file import PredictionFile
from raydebias.serving.runnable import SCALES, Runnable, of_callable, of_saved
from raydebias.store import layout

LARGEST_SIDE = 2048
_KINDS = "a model's folder, an ONNX file, a CSV of path,prediction, or in Python a callable"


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
