"""The calls that plan work on a space: tune, train, and the audit that comes before them."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydebias.api.arguments import (
    PathLike,
    as_document,
    as_dollars,
    as_list,
    as_overrides,
    as_path,
    as_seconds,
    as_source,
    check_type,
    method_name,
    out_folder,
    override,
    plain,
    storage_errors,
)
from raydebias.config.document import Document, Overrides, find_space, shipped_spaces
from raydebias.config.plan import Plan
from raydebias.config.planner import make_plan
from raydebias.config.ranges import searched_keys
from raydebias.config.sections import ModelSpec
from raydebias.errors import InputError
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

Ignore = str | Sequence[str] | None
Space = PathLike | Mapping[str, Any]
# Of a time limit, this share and at most these seconds are kept for stopping Ray and writing the report.
CLOSING_SHARE = 0.2
CLOSING_SECONDS = 20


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


def _search_out(out: PathLike | None, name: str) -> Folder:
    return out_folder(out, name) if out else own_folder(name)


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
    override(document, overrides, options)
    with storage_errors():
        folder = _search_out(out, _search_name(document))
        manifest = read_manifest(folder)
        stored = stored_space(document, manifest, folder) if manifest else None
        if stored:
            override(stored, overrides, options)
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
        from raydebias.methods.registry import check_distinct_names, code_to_ship

        code = {path for path in map(code_to_ship, plug_ins) if path}
        check_distinct_names(code)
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
        with storage_errors():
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
    override(document, overrides, options | _described(describe))
    plan = _plan(document)
    study = plan.studies[0]
    if len(plan.studies) > 1 or study.cell or searched_keys(study.tree):
        raise InputError("`train` runs one method with fixed values. Use `tune` for ranges, a matrix or more methods.")
    sections = study.data, study.model, study.proxy, study.tree, plan.search
    settings = digest(*sections, code_digest(study.method))[:6]
    with storage_errors():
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
    override(document, texts, {"data.source": as_source(data), "data.skip_unreadable": True})
    plan = _plan(document)
    name = f"audit-{Path(document.sources[0]).stem}"
    work = digest(plan.studies[0].data.source)
    with storage_errors():
        if not out and Written(default_root() / name, work).state(layout.AUDIT) not in ("free", "own"):
            name += f"-{work[:6]}"
        folder = out_folder(out, name)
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
