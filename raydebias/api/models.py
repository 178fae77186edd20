"""The calls on a model that exists: evaluate, calibrate and predict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydebias.api.arguments import (
    PathLike,
    as_images,
    as_path,
    as_source,
    check_type,
    out_folder,
    override,
    storage_errors,
)
from raydebias.config.document import Document, Overrides
from raydebias.config.planner import resolve_data
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.store import ownership
from raydebias.store.cache import digest, using_the_cache
from raydebias.store.folder import Folder
from raydebias.store.written import Written

if TYPE_CHECKING:
    from raydebias.images.table import Images
    from raydebias.models.saved import SavedModel


def _model(model: Any) -> "SavedModel":
    from raydebias.models.saved import SavedModel, load_model

    check_type("model", model, str | os.PathLike | SavedModel, "a model's folder, or what load_model gave")
    return model if isinstance(model, SavedModel) else load_model(model)


@using_the_cache()
def evaluate(
    model: Any,
    data: Any,
    *,
    overrides: Overrides | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    classes: str | Sequence[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    scale: str | None = None,
    prediction_column: str | None = None,
) -> dict[str, Any]:
    """Score a model on unseen images, of the test split if there is one. Returns what evaluation.json holds.

    `model` is one of ours, an ONNX file, a CSV of path,prediction, or a callable from a batch of float RGB images in
    [0, 1] to logits. A callable needs `classes` and `image_size`. `scale` states what it takes, such as imagenet.
    """
    from raydebias.evaluating.evaluate import evaluate
    from raydebias.evaluating.models import open_model

    check_type("scale", scale, str | None, "text")
    check_type("prediction_column", prediction_column, str | None, "text")
    spec = _data_spec("evaluate", overrides, source=as_source(data))
    opened = open_model(model, spec, device, classes, image_size, scale, prediction_column)
    with storage_errors():
        work = digest(opened.identity, opened.classes, spec)
        folder = out_folder(out, f"evaluate-{Path(spec.source).stem}-{work[:6]}")
        ownership.check_own(folder, ownership.EVALUATION)
        return evaluate(opened, spec, Written(folder, work), device)


def _data_spec(command: str, overrides: Overrides | None, **data: Any) -> DataSpec:
    """For a command that only reads images."""
    document = Document(command, {"data": dict.fromkeys(data)})
    override(document, overrides, {f"data.{key}": value for key, value in data.items()})
    return resolve_data(document)


def _unlabelled(images: Any, spec: DataSpec) -> "Images":
    from raydebias.images.readers.choose import find_images
    from raydebias.images.readers.memory import list_unlabelled

    images = as_images(images)
    places = images if isinstance(images, list | tuple) else [images]
    if len(places) and all(isinstance(place, str | os.PathLike) for place in places):
        return find_images([os.fspath(place) for place in places], spec)
    return list_unlabelled(images, spec)


def predictions(
    model: Any, images: Any, overrides: Overrides | None, heat_maps: PathLike | None, device: str, scores: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and the images that cannot be read."""
    from raydebias.serving.predict import predict
    from raydebias.serving.runnable import of_saved

    spec = _data_spec("predict", overrides)
    loaded = _model(model)
    path = as_path("heat_maps", heat_maps)
    folder = Path(path).expanduser() if path else None
    return predict(of_saved(loaded, device, spec.page), _unlabelled(images, spec), folder, scores)


@using_the_cache()
def calibrate(
    model: Any,
    data: Any,
    *,
    out: PathLike,
    shares: str | Mapping[str, float] | None = None,
    recall: str | Mapping[str, float] | None = None,
    overrides: Overrides | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Write a copy of a model with other class offsets to the new folder `out`, and say what that changes.

    `shares` is "same" or each class's share of `data`, which then needs no labels.
    `recall` maps one class to the share of its images to find.
    """
    from raydebias.evaluating.calibrate import to_recall, to_shares
    from raydebias.serving.runnable import of_saved

    for name, value in (("shares", shares), ("recall", recall)):
        check_type(name, value, str | Mapping | None, "text or a dict")
    if bool(shares) == bool(recall):
        raise InputError(
            "Give one of --shares same, --shares a=0.7,b=0.3 and --recall CLASS=0.9. No shares are assumed."
        )
    check_type("out", out, str | os.PathLike, "a path")
    with storage_errors():
        folder = Folder.at(out)
        folder.check_writable()
        if folder.files():
            raise InputError(f"--out names {folder}, which is not empty. Nothing was written. Give it a new folder.")
        spec = _data_spec("calibrate", overrides, **({"source": as_source(data)} if recall else {}))
        runnable = of_saved(_model(model), device, spec.page)
        if shares:
            return to_shares(runnable, _unlabelled(data, spec), shares, spec, folder)
        return to_recall(runnable, recall or "", spec, folder)


def predict(
    model: Any,
    images: Any,
    *,
    overrides: Overrides | None = None,
    heat_maps: PathLike | None = None,
    device: str = "auto",
    scores: bool = False,
) -> list[dict[str, Any]]:
    """Each image's `path`, `prediction`, `confidence`, and whether it is `unfamiliar`.

    With a folder as `heat_maps`, each gets a picture there. With `scores`, each has a `score_<class>` for each class.
    `images` is one or more files, folders or label files, or arrays, Pillow images, a pandas frame or a Dataset.
    """
    from raydebias.images.table import refuse

    rows, unreadable = predictions(model, images, overrides, heat_maps, device, scores)
    refuse("These images cannot be read:", unreadable)
    return rows
