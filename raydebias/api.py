"""`tune` and `train`, for Python and for the command line."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from raydebias.errors import InputError, RunError
from raydebias.spec.document import Document, Overrides, find_space, shipped_spaces
from raydebias.spec.plan import Plan
from raydebias.spec.planner import make_plan
from raydebias.spec.ranges import searched_keys
from raydebias.spec.sections import ADDED_FIELDS, Settings
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.layout import slug
from raydebias.store.output import Output, read_record
from raydebias.store.workspace import default_out

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{error}\nNothing finished is lost: mend that, and the same command resumes.") from error


def _override(document: Document, overrides: Overrides | None, options: dict[str, Any]) -> None:
    document.override(overrides or {})
    document.override({key: value for key, value in options.items() if value is not None})


def _plan(document: Document, record: dict[str, Any] | None = None) -> Plan:
    from raydebias.trials.catalog import MethodCatalog

    return make_plan(document, MethodCatalog(), record["defaults"] if record else None)


def plan_search(
    space: PathLike,
    out: PathLike | None,
    data: PathLike | None,
    trials: int | None,
    overrides: Overrides | None,
) -> tuple[Plan, Folder]:
    options = {"data.source": data, "search.trials": trials}
    if isinstance(overrides, Iterator):
        overrides = list(overrides)
    document = Document.read(space)
    _override(document, overrides, options)
    plan = _plan(document)
    folder = Folder.at(out) if out else default_out(f"{plan.name}-{plan.data_name}")
    with _storage_errors():
        record = read_record(folder)
    if not record:
        return plan, folder
    from raydebias.search.record import check_settings

    # A shipped space may have changed since the study began.
    refusals = []
    for version in (document, *Document.retired(space)):
        try:
            if version is not document:
                _override(version, overrides, options)
            version.order_matrix(record["space"]["matrix"])
            check_settings(record, plan := _plan(version, record), "tune", folder)
        except InputError as error:
            refusals.append(error)
        else:
            return plan, folder
    raise min(refusals, key=lambda error: str(error).count("\n"))


def plan_audit(data: PathLike, overrides: Overrides, out: PathLike | None) -> tuple[Plan, Folder]:
    # The data and model of the search that follows, which then finds its features cached.
    search = Document.read(shipped_spaces()["own_images"]).tree
    document = Document("audit", {"methods": {"erm": {}}, "data": search["data"], "model": search["model"]})
    _override(document, overrides, {"data.source": data})
    plan = _plan(document)
    return plan, Folder.at(out) if out else default_out(f"audit-{plan.data_name}")


def job_address(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS", "")
    return address if address.startswith(("http://", "https://")) else None


def _submit(address: str, space: PathLike, options: dict[str, Any], overrides: Overrides) -> Output:
    """Paths go as they were typed, because they name the head's files."""
    from raydebias.launch.jobs import submit

    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    texts = [overrides] if isinstance(overrides, str) else list(overrides)
    document = Document.read(space)
    document.override(texts)
    code: set[str] = set()
    for name in document.plug_ins():
        from raydebias.methods.registry import code_to_ship

        code.update(filter(None, [code_to_ship(name)]))
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return Output(submit(address, find_space(space), sorted(code), flags + [f"--set={text}" for text in texts]))


def tune(
    space: PathLike,
    *,
    out: PathLike | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
    overrides: Overrides | None = None,
    address: str | None = None,
    dry_run: bool = False,
) -> Output:
    """Search a space file or a shipped space, then retrain and test each winner.

    The same call again resumes. `overrides` maps dotted keys to values, or lists `KEY=VALUE` strings.
    With `dry_run` the space is only checked, and the returned folder is left as it was.
    """
    if (jobs := job_address(address)) and not dry_run:
        return _submit(jobs, space, {"out": out, "data": data, "trials": trials}, overrides or {})
    plan, folder = plan_search(space, out, data, trials, overrides)
    if not dry_run:
        from raydebias.report.page import write_report
        from raydebias.search.driver import execute

        with _storage_errors():
            execute(plan, folder, "tune", address)
            write_report(Output(str(folder)))
    return Output(str(folder))


def train(
    method: str,
    *,
    data: PathLike | None = None,
    workers: int | None = None,
    seed: int | None = None,
    overrides: Overrides | None = None,
    out: PathLike | None = None,
) -> Output:
    """Train and test one model with fixed settings. The same call again resumes."""
    import torch

    from raydebias.search.driver import execute

    # Unlike a search, one run has the machine to itself.
    cpus = torch.get_num_threads() if workers in (None, 1) else 1
    document = Document("train", {"resources": {"cpus": cpus}})
    document.override({"methods": {method.rpartition(":")[2]: {"method": method}}})
    options = {
        "data.source": data,
        "resources.workers": workers,
        "search.seed": seed,
        "search.final_seeds": 1,
    }
    _override(document, overrides, options)
    plan = _plan(document)
    study = plan.studies[0]
    if len(plan.studies) > 1 or study.cell or searched_keys(study.tree):
        raise InputError("`train` runs one method with fixed values. Use `tune` for ranges, a matrix or more methods.")
    sections = (_as_first_released(section) for section in (study.data, study.model, study.proxy))
    settings = digest(*sections, study.tree, plan.search)[:6]
    folder = Folder.at(out) if out else default_out(f"train-{slug(study.label)}-{plan.data_name}-{settings}")
    with _storage_errors():
        execute(_plan(document, read_record(folder)), folder, "train", None)
    return Output(str(folder))


def _as_first_released(section: Settings) -> dict[str, Any]:
    """Without later fields at their defaults, so that a run's folder keeps its name from release to release."""
    changed = section.model_dump(exclude_defaults=True)
    return section.model_dump(exclude=ADDED_FIELDS - changed.keys())
