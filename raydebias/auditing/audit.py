"""Runs an audit and writes its page and lists."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raydebias.auditing.commands import Commands
from raydebias.auditing.comparison import Comparison, compare
from raydebias.auditing.inspection import Inspection
from raydebias.auditing.lists import write_lists
from raydebias.auditing.page import audit_page, patch_kinds
from raydebias.config.plan import Plan, data_title
from raydebias.config.sections import DataSpec, TrainSpec
from raydebias.data import sources
from raydebias.data.dataset import SPLITS, Dataset
from raydebias.data.description import data_warnings, describe_data, describe_values
from raydebias.data.readers.unlabelled import find_images
from raydebias.errors import InputError, RunError
from raydebias.launch.addresses import job_address
from raydebias.launch.cluster import Cluster
from raydebias.models.choice import describe_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.selection.cues import find_cues
from raydebias.selection.examiner import Examiner
from raydebias.selection.proxies.base import ProxyInputs
from raydebias.selection.proxies.registry import PROXIES, fit_proxy
from raydebias.store import layout, ownership
from raydebias.store.cache import digest
from raydebias.store.findings import Cue, Survey
from raydebias.store.folder import Folder
from raydebias.store.written import Written
from raydebias.training.features import encoded, remembered_backbone
from raydebias.training.hardware import choose_device
from raydebias.training.lens import Lens
from raydebias.trials.inputs import examiner_for
from raydebias.trials.known_bias import known_values, with_spread_bias
from raydebias.trials.preparation import recipe
from raydebias.trials.resolve import DataFacts, resolve
from raydebias.wording.audit import Audited, Compared, audit_statement
from raydebias.wording.cues import describe_cue
from raydebias.wording.findings import CHECK_CONFLICTS, describe_suspects
from raydebias.wording.statement import Statement

MOST_TO_MARK = 1000


@dataclass(frozen=True)
class Audit:
    name: str
    about: str
    counts: list[list[str]]
    faults: dict[str, list[str]]
    notes: list[str]  # On the data's files.
    statement: Statement
    useful_lists: list[str]  # By their usual names.
    summary: dict[str, Any]  # audit.json


class _Prepared(NamedTuple):
    dataset: Dataset
    inputs: ProxyInputs  # What the proxy of a search would be given.
    examiner: Examiner | None
    comparison: Comparison | None


def audit(plan: Plan, out: Folder, settings: list[str], device: str, compared_folder: str | None = None) -> Audit:
    """`settings` are the `--set` values that the next command must repeat."""
    data = plan.studies[0].data
    out.check_writable()
    ownership.check_own(out, ownership.AUDIT)
    folder = Path(compared_folder).expanduser().absolute() if compared_folder else None
    dataset, inputs, examiner, comparison = _prepare(plan, device, folder)
    survey = examiner.survey if examiner else None
    cues = find_cues(dataset)
    inspection = _inspect(dataset, inputs, cues, survey)
    to_mark = inspection.marking_order()[:MOST_TO_MARK]
    written = Written(out, work=digest(data.source))
    lists = write_lists(written, inspection, to_mark, comparison.paths_to_label if comparison else None, data)
    commands = Commands(data, settings, out, folder)
    subject = patch_kinds(examiner) if examiner else None
    if subject:
        text = json.dumps(subject["file"], indent=1).encode()
        lists[layout.PATCH_KINDS] = written.write_list(layout.PATCH_KINDS, text, [data.patch_kinds or ""])
    statement = _statement(inspection, inputs.features, comparison, lists, commands)
    summary = {
        "shortcut": inspection.findings.summary.shortcut,
        "cues": [{"name": cue.name, "accuracy": cue.accuracy, "sentence": describe_cue(cue)} for cue in cues],
        "reliance": {name: survey.shares.get(name) if survey else None for name in NUISANCES},
        "unfamiliar_share": comparison.unfamiliar_share if comparison else None,
        "findings": [statement.headline, *statement.data, *statement.evidence],
        "statement": statement.model_dump(),
        "suspect_labels": int(inspection.suspects.sum()),
        "page": f"{out}/{layout.AUDIT}",
        "lists": lists,
    }
    notes = [*data_warnings(dataset), *(comparison.notes if comparison else ())]
    summary["warnings"] = notes + _label_warnings(inspection, lists[layout.SUSPECTS])
    found = Audit(
        name=data_title([data.source]),
        about=" ".join([describe_data(dataset), *describe_values(dataset)[1:]]),
        counts=_counts(inspection),
        faults=_faults(dataset),
        notes=notes,
        statement=statement,
        useful_lists=_useful_lists(inspection, lists),
        summary=summary,
    )
    written.write_json(layout.AUDIT_SUMMARY, summary)
    page = audit_page(inspection, to_mark, examiner, comparison, commands, audit=found, subject=subject)
    written.write(layout.AUDIT, page)
    return found


def _prepare(plan: Plan, device: str, compared_folder: Path | None) -> _Prepared:
    study = plan.studies[0]
    train = TrainSpec(**study.tree["train"])
    dist = DistContext(choose_device(plan.resources.device if device == "auto" else device))
    new_images = find_images([str(compared_folder)], DataSpec()) if compared_folder else None  # Before the slow part.
    with _pool(plan, device) as pool:
        spec, crop = recipe(study)
        dataset = sources.prepare(spec, pool, crop)
        resolved = resolve(plan, {study.name: DataFacts(dataset.image_size, marked=False)}, stored=None)
        model, proxy = resolved.choices[study.name]
        if new_images and not model.pretrained:
            raise InputError(
                f"--compare needs a pretrained backbone, and for these images the model is {describe_model(model)}. "
                "Add --set model.backbone=auto --set model.pretrained=true"
            )
        log.info("Looking for a shortcut with %s.", describe_model(model))
        features = dataset
        examiner = None
        comparison = None
        if model.pretrained:
            backbone = remembered_backbone(tuple(dataset.info["shape"]), model)
            lens = Lens(backbone, dataset.framing, train.precision, pool)
            pool.expect(lambda cores: lens.core_seconds(sum(dataset.info["sizes"].values())) / cores)
            if study.model.ignore != "none":
                examiner = examiner_for(study, model, dataset, lens)
            if model.frozen or PROXIES[proxy.kind].reads_features:
                features = encoded(dataset, lens)
            if new_images:
                comparison = compare(new_images, dataset, lens)
    trained = features if model.frozen else dataset
    model = model.model_copy(update={"ignore": "none"})  # An audit shows the whole pictures.
    return _Prepared(dataset, ProxyInputs(trained, features, model, proxy, train, dist), examiner, comparison)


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


def _statement(
    inspection: Inspection, features: Dataset, comparison: Comparison | None, lists: dict[str, str], commands: Commands
) -> Statement:
    compared = None
    if comparison and commands.compared:
        name = lists[layout.TO_LABEL]
        compared = Compared(
            folder=commands.compared.name,
            images=len(comparison.unfamiliar),
            unfamiliar_share=comparison.unfamiliar_share,
            cues=comparison.cues,
            list_name=name,
            to_label=len(comparison.to_label),
            command=commands.search({"data.target_images": f"{commands.out}/{name}"}),
        )
    audited = Audited(
        findings=inspection.findings.summary,
        suspects=int(inspection.suspects.sum()),
        asks_for_marks=inspection.marks_help,
        spread=with_spread_bias(features).info.get("spread") if known_values(features) > 1 else None,
        compared=compared,
        search=commands.search() if inspection.dataset.inventory else "",
    )
    return audit_statement(audited)


def _label_warnings(inspection: Inspection, suspects_list: str) -> list[str]:
    warnings = []
    if inspection.suspects.any():
        warnings.append(describe_suspects(int(inspection.suspects.sum()), suspects_list))
    if len(inspection.conflicts):
        warnings.append(CHECK_CONFLICTS)
    return warnings


def _useful_lists(inspection: Inspection, lists: dict[str, str]) -> list[str]:
    useful = {
        layout.SUSPECTS: bool(inspection.suspects.any()),
        layout.CONFLICTS: len(inspection.conflicts) > 0,
        layout.TO_MARK: inspection.marks_help,
        layout.TO_LABEL: layout.TO_LABEL in lists,
    }
    return [name for name, is_useful in useful.items() if is_useful]


def _faults(dataset: Dataset) -> dict[str, list[str]]:
    duplicates = []
    for copies in dataset.inventory.get("duplicates", []):
        duplicates.append(" = ".join(f"{copy['name']} ({copy['split']})" for copy in copies))
    return {"Unreadable files": dataset.inventory.get("unreadable", []), "Sets of duplicates": duplicates}


def _counts(inspection: Inspection) -> list[list[str]]:
    dataset = inspection.dataset
    columns = {split: dataset.labels(split) for split in SPLITS}
    columns["conflicts"] = inspection.labels[inspection.conflicts]
    columns["suspect labels"] = inspection.labels[inspection.suspects]
    counts = torch.stack([torch.bincount(labels, minlength=len(dataset.classes)) for labels in columns.values()], dim=1)
    lines = [[name, *map(str, row)] for name, row in zip(dataset.classes, counts.tolist(), strict=True)]
    return [["class", *columns], *lines]
