"""Runs an audit and writes its page and lists."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raydebias.auditing.gallery import gallery
from raydebias.auditing.inspection import Inspection
from raydebias.auditing.lists import write_lists
from raydebias.auditing.subject import patch_kinds
from raydebias.config.plan import Plan
from raydebias.config.sections import TrainSpec
from raydebias.data import sources
from raydebias.data.dataset import SPLITS, Dataset
from raydebias.data.description import data_warnings, describe_data, describe_values
from raydebias.errors import RunError
from raydebias.launch.addresses import job_address
from raydebias.launch.cluster import Cluster
from raydebias.models.choice import describe_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.report.edits import edit_rows
from raydebias.report.private_paths import private_folders
from raydebias.report.render import render
from raydebias.selection.cues import find_cues
from raydebias.selection.examiner import Examiner
from raydebias.selection.proxies.base import ProxyInputs
from raydebias.selection.proxies.registry import PROXIES, fit_proxy
from raydebias.store import layout, ownership
from raydebias.store.cache import digest
from raydebias.store.findings import Cue, Survey
from raydebias.store.folder import Folder
from raydebias.store.lists import write_list
from raydebias.training.features import encoded, remembered_backbone
from raydebias.training.hardware import choose_device
from raydebias.training.lens import Lens
from raydebias.trials.inputs import examiner_for
from raydebias.trials.known_bias import known_values, with_spread_bias
from raydebias.trials.preparation import recipe
from raydebias.trials.resolve import DataFacts, resolve
from raydebias.wording.cues import describe_cue
from raydebias.wording.findings import CHECK_CONFLICTS, STATEMENTS, describe_spread, describe_suspects, explain

MOST_TO_MARK = 1000


@dataclass(frozen=True)
class Audit:
    name: str
    about: str
    counts: list[list[str]]
    faults: dict[str, list[str]]
    commands: list[str]  # To run once corrections are saved.
    summary: dict[str, Any]  # audit.json


def audit(plan: Plan, out: Folder, settings: list[str], device: str) -> Audit:
    """`settings` are the `--set` values that the next command must repeat."""
    data = plan.studies[0].data
    out.check_writable()
    ownership.check_own(out, ownership.AUDIT)
    dataset, inputs, examiner = _prepare(plan, device)
    survey = examiner.survey if examiner else None
    cues = find_cues(dataset)
    inspection = _inspect(dataset, inputs, cues, survey)
    to_mark = inspection.marking_order()[:MOST_TO_MARK]
    lists = write_lists(out, inspection, to_mark, data)
    subject = patch_kinds(examiner) if examiner else None
    if subject:
        text = json.dumps(subject["file"], indent=1).encode()
        lists[layout.PATCH_KINDS] = write_list(out, layout.PATCH_KINDS, text, [data.patch_kinds or ""])
        subject["commands"] = _subject_commands(data.source, settings, out)
    summary = {
        "shortcut": inspection.findings.summary.shortcut,
        "cues": [{"name": cue.name, "accuracy": cue.accuracy, "sentence": describe_cue(cue)} for cue in cues],
        "reliance": {name: survey.shares.get(name) if survey else None for name in NUISANCES},
        "findings": _paragraphs(inspection, inputs.features),
        "suspect_labels": int(inspection.suspects.sum()),
        "page": f"{out}/{layout.AUDIT}",
        "lists": lists,
        "warnings": _warnings(inspection, lists[layout.SUSPECTS]),
    }
    found = Audit(
        name=plan.data_name,
        about=" ".join([describe_data(dataset), *describe_values(dataset)[1:]]),
        counts=_counts(inspection),
        faults=_faults(dataset),
        commands=_commands(data.source, settings, out) if dataset.inventory else [],
        summary=summary,
    )
    pictures = gallery(inspection, to_mark) | {"key": digest(data.source), "editable": bool(found.commands)}
    private = private_folders([data.model_dump()], inspection.listed_names)
    out.write_json(layout.AUDIT_SUMMARY, summary)  # First, since the folder is known by it.
    edits = edit_rows(examiner.shown, sees_subject=False) if examiner else []
    out.write(layout.AUDIT, render("audit.html", private, audit=found, gallery=pictures, edits=edits, subject=subject))
    return found


def _prepare(plan: Plan, device: str) -> tuple[Dataset, ProxyInputs, Examiner | None]:
    """The images, and what the proxy of a search would be given."""
    study = plan.studies[0]
    train = TrainSpec(**study.tree["train"])
    dist = DistContext(choose_device(plan.resources.device if device == "auto" else device))
    with _pool(plan, device) as pool:
        spec, crop = recipe(study)
        dataset = sources.prepare(spec, pool, crop)
        resolved = resolve(plan, {study.name: DataFacts(dataset.image_size, marked=False)}, stored=None)
        model, proxy = resolved.choices[study.name]
        log.info("Looking for a shortcut with %s.", describe_model(model))
        features = dataset
        examiner = None
        if model.pretrained:
            lens = Lens(remembered_backbone(dataset, model), dataset.framing, train.precision, pool)
            if study.model.ignore != "none":
                examiner = examiner_for(study, model, dataset, lens)
            if model.frozen or PROXIES[proxy.kind].reads_features:
                features = encoded(dataset, lens)
    trained = features if model.frozen else dataset
    model = model.model_copy(update={"ignore": "none"})  # An audit shows the whole pictures.
    return dataset, ProxyInputs(trained, features, model, proxy, train, dist), examiner


def _pool(plan: Plan, device: str) -> contextlib.AbstractContextManager[Pool]:
    """A card that was named is this machine's. Otherwise the GPUs of a cluster that is joined may encode."""
    if device.startswith("cuda"):
        return contextlib.nullcontext(Pool(device))
    resources = plan.resources
    if device == "cpu":
        resources = resources.model_copy(update={"gpus": 0})
    return Cluster("local" if job_address(None) else None, resources)


def _inspect(dataset: Dataset, inputs: ProxyInputs, cues: list[Cue], survey: Survey | None) -> Inspection:
    # An MLP's steps are too short to share. Where torch was imported first, its other threads would only spin.
    threads = 1 if inputs.model.backbone == "mlp" else torch.get_num_threads()
    try:
        with _threads(threads):
            proxy = fit_proxy(inputs, cues, survey)
            return Inspection(dataset, proxy.findings, proxy.doubt_test(inputs))
    except RunError as error:
        raise RunError(str(error).replace("train.lr", "proxy.lr")) from error


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _paragraphs(inspection: Inspection, features: Dataset) -> list[str]:
    findings = inspection.findings.summary
    paragraphs = [
        STATEMENTS[findings.shortcut],
        *explain(findings, findings.survey.shortcuts if findings.survey else []),
    ]
    if known_values(features) > 1:
        spread = with_spread_bias(features).info.get("spread")
        if spread:
            paragraphs.append(describe_spread(spread))
    return paragraphs


def _warnings(inspection: Inspection, suspects_list: str) -> list[str]:
    warnings = list(data_warnings(inspection.dataset))
    if inspection.suspects.any():
        warnings.append(describe_suspects(int(inspection.suspects.sum()), suspects_list))
    if len(inspection.conflicts):
        warnings.append(CHECK_CONFLICTS)
    return warnings


def _faults(dataset: Dataset) -> dict[str, list[str]]:
    duplicates = []
    for copies in dataset.inventory.get("duplicates", []):
        duplicates.append(" = ".join(f"{copy['name']} ({copy['split']})" for copy in copies))
    return {"Unreadable files": dataset.inventory.get("unreadable", []), "Sets of duplicates": duplicates}


def _commands(source: str, settings: list[str], out: Folder) -> list[str]:
    """To look again, and to search, with corrections."""
    given = [text for text in settings if _key(text) == "data.corrections"]
    return _next_commands(source, settings, out, given[-1] if given else f"data.corrections={layout.CORRECTIONS}")


def _subject_commands(source: str, settings: list[str], out: Folder) -> list[str]:
    again, search = _next_commands(source, settings, out, f"data.patch_kinds={layout.PATCH_KINDS}")
    return [again, f"{search} --ignore surroundings"]


def _next_commands(source: str, settings: list[str], out: Folder, setting: str) -> list[str]:
    path = Path(source)
    if Path.cwd() in path.parents:
        path = path.relative_to(Path.cwd())
    words = ["--data", str(path)]
    for text in settings:
        if _key(text) != _key(setting):
            words += ["--set", text]
    words += ["--set", setting]
    again = ["raydebias", "audit", *words, "--out", str(out)]
    search = ["raydebias", "tune", "--space", "own_images", *words]
    return [shlex.join(again), shlex.join(search)]


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def _counts(inspection: Inspection) -> list[list[str]]:
    dataset = inspection.dataset
    columns = {split: dataset.labels(split) for split in SPLITS}
    columns["conflicts"] = inspection.labels[inspection.conflicts]
    columns["suspect labels"] = inspection.labels[inspection.suspects]
    counts = torch.stack([torch.bincount(labels, minlength=len(dataset.classes)) for labels in columns.values()], dim=1)
    lines = [[name, *map(str, row)] for name, row in zip(dataset.classes, counts.tolist(), strict=True)]
    return [["class", *columns], *lines]
