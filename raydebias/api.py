"""The commands as functions, for Python and for the command line."""

import contextlib
import functools
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydebias.arguments import (
    as_document,
    as_dollars,
    as_images,
    as_list,
    as_overrides,
    as_path,
    as_seconds,
    as_source,
    check_type,
    method_name,
    plain,
)
from raydebias.config.document import Document, Overrides, find_space, shipped_spaces
from raydebias.config.plan import Plan
from raydebias.config.planner import make_plan, resolve_data
from raydebias.config.ranges import searched_keys
from raydebias.config.sections import DataSpec, ModelSpec
from raydebias.errors import InputError, RunError
from raydebias.launch.addresses import job_address
from raydebias.progress import log
from raydebias.store import layout, ownership
from raydebias.store.activity import check_owner, claim, default_root, own_folder, user
from raydebias.store.cache import digest, using_the_cache
from raydebias.store.folder import Folder
from raydebias.store.layout import slug
from raydebias.store.output import Manifest, Output, read_manifest
from raydebias.store.written import Written

if TYPE_CHECKING:
    from raydebias.auditing.audit import Audit
    from raydebias.images.table import Images
    from raydebias.models.saved import SavedModel

PathLike = str | os.PathLike[str]
Ignore = str | Sequence[str] | None
Space = PathLike | Mapping[str, Any]
# Of a time limit, this share and at most these seconds are kept for stopping Ray and writing the report.
CLOSING_SHARE = 0.2
CLOSING_SECONDS = 20


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{error}\nNothing finished is lost: mend that, and the same command resumes.") from error


def _override(document: Document, overrides: Overrides | None, options: dict[str, Any]) -> None:
    document.override(as_overrides(overrides))
    document.override(plain({key: value for key, value in options.items() if value is not None}))
    names_methods = any(path[0] == "methods" for path in document.overridden)
    if names_methods and document.shipped and ("search", "erm_alone") not in document.overridden:
        document.override({"search.erm_alone": False})


def _plan(document: Document, manifest: Manifest | None = None) -> Plan:
    """Under the defaults with which a stored search began."""
    from raydebias.images.readers.choose import takes_bias_ratio
    from raydebias.trials.resolve import MethodCatalog

    began_with = manifest.space["matrix"] if manifest else {}
    if "data.bias_ratio" not in began_with and not takes_bias_ratio(document.sources[0]):
        document.drop_shipped_axis("data.bias_ratio")  # The papers' spaces vary a ratio that photos do not have.
    document.order_matrix(began_with)
    return make_plan(document, MethodCatalog(), manifest.defaults if manifest else None)


def _plan_in(folder: Folder, document: Document, command: str) -> Plan:
    """Refuses a folder that holds other work, or runs that would not be comparable."""
    from raydebias.search.resuming import check_settings, current_manifest

    check_owner(folder)
    manifest = current_manifest(folder, document.methods)
    plan = _plan(document, manifest)
    check_settings(manifest, plan, command, folder)
    ownership.check_own(folder, ownership.SEARCH)
    return plan


def _described(describe: PathLike | None) -> dict[str, Any]:
    return {"data.descriptions": as_path("describe", describe), "model.names": "auto"} if describe else {}


def _out(out: PathLike | None, name: str) -> Folder:
    path = as_path("out", out)
    return Folder.at(path) if path else default_root() / name


def _search_out(out: PathLike | None, name: str) -> Folder:
    return _out(out, name) if out else own_folder(name)


def plan_search(
    space: Space,
    out: PathLike | None,
    data: Any,
    trials: int | None,
    overrides: Overrides | None,
    ignore: Ignore = None,
    describe: PathLike | None = None,
) -> tuple[Plan, Folder]:
    from raydebias.search.resuming import stored_space

    overrides = as_overrides(overrides)
    options = {"data.source": as_source(data), "search.trials": trials, "model.ignore": ignore} | _described(describe)
    document = as_document(space)
    _override(document, overrides, options)
    with _storage_errors():
        folder = _search_out(out, _search_name(document))
        manifest = read_manifest(folder)
        stored = stored_space(document, manifest, folder) if manifest else None
        if stored:
            _override(stored, overrides, options)
        plan = _plan_in(folder, stored or document, "tune")
    if stored and manifest:
        _note_what_is_kept(document, manifest)
    return plan, folder


def _search_name(document: Document) -> str:
    """It follows from the data alone, so that a search is found again whatever else its shipped space now holds."""
    name = f"{document.name}-{document.data_name}"
    ignore = str(document.tree["model"]["ignore"]) if ("model", "ignore") in document.overridden else "auto"
    if ignore != "auto":  # The verdict may advise it, and it must not meet the first search's folder.
        name += f"-ignore-{slug(ModelSpec(ignore=ignore).ignore.replace(',', '-'))}"
    return name


def _note_what_is_kept(given: Document, manifest: Manifest) -> None:
    from raydebias.search.resuming import changed_settings

    try:
        changes = changed_settings(manifest, _plan(given, manifest))
    except InputError:  # The command fits only the stored space.
        return
    if changes:
        log.info(
            "This search goes on with the settings that it began with (%s, %d in all). "
            "For those that the command would give now, use another --out.",
            changes[0],
            len(changes),
        )


def _as_texts(overrides: Overrides | None) -> list[str]:
    found = as_overrides(overrides)
    if isinstance(found, dict):
        return [f"{key}={json.dumps(value)}" for key, value in found.items()]
    return found


def _submit(address: str, space: Space, options: dict[str, Any], overrides: Overrides | None) -> Output:
    """Paths go as they were typed, because they name the head's files."""
    from raydebias.launch.jobs import submit

    check_type("For a job on a cluster, data", options["data"], str | os.PathLike | None, "a path on its head")
    document = as_document(space)
    texts = _as_texts(overrides)
    document.override(texts)
    plug_ins = [name for name in document.methods.values() if ":" in name]
    code = set()
    if plug_ins:
        from raydebias.methods.registry import code_to_ship

        code = {path for path in map(code_to_ship, plug_ins) if path}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--set={text}" for text in texts]
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(space, Mapping):
            file = Path(scratch, f"{document.name}.yaml")
            file.write_text(json.dumps(plain(space)), encoding="utf-8")
        else:
            file = find_space(space)
        return Output(submit(address, file, sorted(code), flags))


@using_the_cache()
def tune(
    space: Space,
    *,
    out: PathLike | None = None,
    data: Any = None,
    trials: int | None = None,
    overrides: Overrides | None = None,
    address: str | None = None,
    dry_run: bool = False,
    time_limit: str | float | None = None,
    budget: float | None = None,
    track: str | Sequence[str] | None = None,
    ignore: Ignore = None,
    describe: PathLike | None = None,
) -> Output:
    """Search a space file, a shipped space or a dict, then retrain and test each winner.

    The same call again resumes. `data` is a path, a benchmark's name, `(images, labels)`, a pandas frame,
    or a torch or Hugging Face Dataset.
    `overrides` maps dotted keys to values, or lists `KEY=VALUE` strings. `time_limit` is seconds, or text such as 10m.
    `budget` ends it as a time limit does, once it has cost that many dollars. `track` is mlflow, wandb, or both.
    `ignore` names what the models must not see: surroundings, camera, or both.
    `describe` is a table of label,description, for classes whose names say too little.
    With `dry_run` the space is only checked, and the returned folder is left as it was.
    """
    seconds = as_seconds(time_limit)
    deadline = time.monotonic() + seconds - min(CLOSING_SHARE * seconds, CLOSING_SECONDS)
    dollars = as_dollars(budget)
    check_type("address", address, str | None, "text")
    jobs = job_address(address)
    if jobs and not dry_run:
        options = {
            "out": as_path("out", out),
            "data": data,
            "trials": trials,
            "describe": as_path("describe", describe),
        }
        options |= {"ignore": as_list("ignore", ignore), "budget": budget, "track": as_list("track", track)}
        if time_limit is not None:
            options["time-limit"] = f"{seconds:f}s"
        return _submit(jobs, space, options, overrides)
    planned = functools.partial(
        plan_search, space, out, as_source(data), trials, as_overrides(overrides), ignore, describe
    )
    plan, folder = planned()
    output = Output(str(folder))
    if not dry_run:
        from raydebias.search.driver import Limits, execute
        from raydebias.search.trackers import find_trackers

        trackers = find_trackers(as_list("track", track))
        with _storage_errors():
            folder.check_writable()
            if claim(folder).owner != user():  # Someone took it meanwhile.
                plan, folder = planned()
                output = Output(str(folder))
            datasets = execute(plan, folder, "tune", address, Limits(deadline, dollars), trackers)
            from raydebias.report.page import write_report
            from raydebias.report.summary import Summary
            from raydebias.serving.examples import write_examples

            try:
                write_examples(Summary(output), datasets)
            finally:
                write_report(output)
    return output


@using_the_cache()
def train(
    method: str | type,
    *,
    data: Any = None,
    workers: int | None = None,
    seed: int | None = None,
    overrides: Overrides | None = None,
    out: PathLike | None = None,
    ignore: Ignore = None,
    describe: PathLike | None = None,
) -> Output:
    """Train and test one model with fixed settings. The same call again resumes. `method` is a name or a class."""
    import torch

    from raydebias.methods.registry import code_digest
    from raydebias.search.driver import execute

    name = method_name(method)
    # Unlike a search, one run has the machine to itself.
    cpus = torch.get_num_threads() if plain(workers) in (None, 1) else 1
    document = Document("train", {"resources": {"cpus": cpus}})
    document.override({"methods": {name.rpartition(":")[2]: {"method": name}}})
    options = {
        "data.source": as_source(data),
        "resources.workers": workers,
        "search.seed": seed,
        "search.final_seeds": 1,
        "model.ignore": ignore,
    }
    _override(document, overrides, options | _described(describe))
    plan = _plan(document)
    study = plan.studies[0]
    if len(plan.studies) > 1 or study.cell or searched_keys(study.tree):
        raise InputError("`train` runs one method with fixed values. Use `tune` for ranges, a matrix or more methods.")
    sections = study.data, study.model, study.proxy, study.tree, plan.search
    settings = digest(*sections, code_digest(study.method))[:6]
    with _storage_errors():
        folder = _search_out(out, f"train-{slug(study.label)}-{document.data_name}-{settings}")
        execute(_plan_in(folder, document, "train"), folder, "train", None)
    return Output(str(folder))


@using_the_cache()
def run_audit(
    data: Any, overrides: Overrides | None, out: PathLike | None, device: str, compare: Any = None, describe: Any = None
) -> tuple["Audit", Folder]:
    from raydebias.auditing.audit import audit

    # It is the start of the search that follows, which then finds its features cached.
    document = Document("audit", Document.read(shipped_spaces()["own_images"]).tree)
    texts = _as_texts(overrides) + _as_texts({"data.descriptions": as_path("describe", describe)} if describe else {})
    _override(document, texts, {"data.source": as_source(data), "data.skip_unreadable": True})
    plan = _plan(document)
    name = f"audit-{Path(document.sources[0]).stem}"
    work = digest(plan.studies[0].data.source)
    with _storage_errors():
        if not out and Written(default_root() / name, work).state(layout.AUDIT) not in ("free", "own"):
            name += f"-{work[:6]}"
        folder = _out(out, name)
        return audit(plan, folder, texts, device, as_path("compare", compare)), folder


def audit(
    data: Any,
    *,
    overrides: Overrides | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    compare: PathLike | None = None,
    describe: PathLike | None = None,
) -> dict[str, Any]:
    """Look for shortcuts and wrong labels, write the page and its lists, and return what audit.json holds.

    `compare` is a folder of unlabelled images from where the model will be used.
    """
    return run_audit(data, overrides, out, device, compare, describe)[0].summary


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
    with _storage_errors():
        work = digest(opened.identity, opened.classes, spec)
        folder = _out(out, f"evaluate-{Path(spec.source).stem}-{work[:6]}")
        ownership.check_own(folder, ownership.EVALUATION)
        return evaluate(opened, spec, Written(folder, work), device)


def _data_spec(command: str, overrides: Overrides | None, **data: Any) -> DataSpec:
    """For a command that only reads images."""
    document = Document(command, {"data": dict.fromkeys(data)})
    _override(document, overrides, {f"data.{key}": value for key, value in data.items()})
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
    with _storage_errors():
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
