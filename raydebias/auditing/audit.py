"""Runs an audit and writes its page and lists."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raydebias.auditing.comparison import Comparison, compare
from raydebias.auditing.inspection import Commands, Inspection, write_lists
from raydebias.auditing.page import audit_page, patch_kinds
from raydebias.config.plan import Plan, data_title
from raydebias.config.ranges import corners
from raydebias.config.sections import DataSpec, TrainSpec
from raydebias.errors import InputError, RunError
from raydebias.examine.encoders import SECONDS_FOR_A_PIXEL
from raydebias.examine.proxies.base import ProxyInputs
from raydebias.examine.proxies.registry import fit_proxy
from raydebias.images.data import Data
from raydebias.images.readers.buckets import on_disk
from raydebias.images.readers.choose import find_images
from raydebias.images.table import SPLITS
from raydebias.launch.addresses import job_address
from raydebias.launch.cluster import Cluster
from raydebias.models.choice import describe_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.store import layout, ownership
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.written import Written
from raydebias.training.hardware import choose_device, using_threads
from raydebias.trials.inputs import examine, prepare_data
from raydebias.trials.known_bias import known_values, with_spread_bias
from raydebias.wording.audit import Audited, Compared, audit_statement
from raydebias.wording.findings import CHECK_CONFLICTS, describe_cue, describe_suspects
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


def audit(plan: Plan, out: Folder, settings: list[str], device: str, compared_folder: str | None = None) -> Audit:
    """`settings` are the `--set` values that the next command must repeat."""
    spec = plan.studies[0].data
    out.check_writable()
    ownership.check_own(out, ownership.AUDIT)
    folder = on_disk(compared_folder, with_its_folder=True).absolute() if compared_folder else None
    inspection, comparison = _inspect(plan, device, folder, out)
    data = inspection.data
    examiner = inspection.examined.examiner
    survey = examiner.survey if examiner else None
    to_mark = inspection.marking_order()[:MOST_TO_MARK]
    written = Written(out, work=digest(spec.source))
    lists = write_lists(written, inspection, to_mark, comparison.table(inspection.images) if comparison else None, spec)
    commands = Commands(spec, settings, out, folder)
    cues = inspection.examined.cues
    subject = patch_kinds(examiner) if examiner else None
    if subject:
        text = json.dumps(subject["file"], indent=1).encode()
        lists[layout.PATCH_KINDS] = written.write_list(layout.PATCH_KINDS, text, [spec.patch_kinds or ""])
    statement = _statement(inspection, comparison, lists, commands)
    summary: dict[str, Any] = {
        "shortcut": inspection.findings.summary.shortcut,
        "cues": [{"name": cue.name, "accuracy": cue.accuracy, "sentence": describe_cue(cue)} for cue in cues],
        "words": {
            name: [each.text for each in inspection.findings.summary.words.get(name, [])]
            for name in data.images.classes
        },
        "sites": [site.as_dict() for site in inspection.findings.summary.sites],
        "reliance": {name: survey.shares.get(name) if survey else None for name in NUISANCES},
        "unfamiliar_share": comparison.unfamiliar_share if comparison else None,
        "statement": statement.model_dump(),
        "suspect_labels": int(inspection.suspects.sum()),
        "page": f"{out}/{layout.AUDIT}",
        "lists": lists,
    }
    notes = [*data.warnings(), *(comparison.notes if comparison else ())]
    summary["warnings"] = notes + _label_warnings(inspection, lists[layout.SUSPECTS])
    found = Audit(
        name=data_title([spec.source]),
        about=" ".join([data.describe(), *data.describe_values()[1:]]),
        counts=_counts(inspection),
        faults=_faults(data),
        notes=notes,
        statement=statement,
        useful_lists=_useful_lists(inspection, lists),
        summary=summary,
    )
    written.write_json(layout.AUDIT_SUMMARY, summary)
    page = audit_page(inspection, to_mark, comparison, commands, audit=found, subject=subject)
    written.write(layout.AUDIT, page)
    return found


def _inspect(
    plan: Plan, device: str, compared_folder: Path | None, out: Folder
) -> tuple[Inspection, Comparison | None]:
    """As a search with this plan begins."""
    study = plan.studies[0]
    dist = DistContext(choose_device(plan.resources.device if device == "auto" else device))
    new_images = find_images([str(compared_folder)], DataSpec()) if compared_folder else None  # Before the slow part.
    with _pool(plan, device) as pool:
        prepared = prepare_data(plan, None, out, pool)
        data = prepared.data[study.name]
        model, proxy_spec = prepared.resolved.choices[study.name]
        if new_images and not model.pretrained:
            raise InputError(
                f"--compare needs a pretrained backbone, and for these images the model is {describe_model(model)}. "
                "Add --set model.backbone=auto --set model.pretrained=true"
            )
        log.info("Looking for a shortcut with %s.", describe_model(model))
        pixels = len(data.images) * (model.input_size or data.images.framing.size) ** 2
        pool.expect(lambda cores: model.pretrained * pixels * SECONDS_FOR_A_PIXEL / cores)
        examined = examine(data, study, prepared.resolved, pool)
        comparison = compare(new_images, data.pooled, examined.encoder) if new_images and examined.encoder else None
    if examined.examination:
        model = model.ignoring(examined.examination.ignored.nuisances)
    inputs = ProxyInputs(examined.dataset, model, proxy_spec, TrainSpec(**next(corners(study.tree["train"]))), dist)
    # An MLP's steps are too short to share. Where torch was imported first, its other threads would only spin.
    try:
        with using_threads(1 if model.backbone == "mlp" else torch.get_num_threads()):
            proxy = fit_proxy(inputs, examined.cues, examined.examination)
            return Inspection(data, examined, proxy.findings, proxy.doubt_test(inputs, examined.test)), comparison
    except RunError as error:
        raise RunError(str(error).replace("train.lr", "proxy.lr")) from error


def _pool(plan: Plan, device: str) -> contextlib.AbstractContextManager[Pool]:
    """A card that was named is this machine's. Otherwise the GPUs of a cluster that is joined may encode."""
    if device.startswith("cuda"):
        return contextlib.nullcontext(Pool(device))
    resources = plan.resources
    if device == "cpu":
        resources = resources.model_copy(update={"gpus": 0})
    return Cluster("local" if job_address(None) else None, resources)


def _statement(
    inspection: Inspection, comparison: Comparison | None, lists: dict[str, str], commands: Commands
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
    examined = inspection.examined
    audited = Audited(
        findings=inspection.findings.summary,
        suspects=int(inspection.suspects.sum()),
        asks_for_marks=inspection.marks_help,
        spread=with_spread_bias(examined.dataset).summary.spread if known_values(examined.images) > 1 else None,
        compared=compared,
        search="" if examined.images.generated else commands.search(),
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


def _faults(data: Data) -> dict[str, list[str]]:
    duplicates = [" = ".join(f"{item.name} ({item.split})" for item in items) for items in data.duplicates]
    return {"Unreadable files": list(data.images.unreadable), "Sets of duplicates": duplicates}


def _counts(inspection: Inspection) -> list[list[str]]:
    images = inspection.images
    columns = {split: inspection.labels[images.splits == split] for split in SPLITS}
    columns["conflicts"] = inspection.labels[inspection.conflicts]
    columns["suspect labels"] = inspection.labels[inspection.suspects]
    counts = torch.stack([torch.bincount(labels, minlength=len(images.classes)) for labels in columns.values()], dim=1)
    lines = [[name, *map(str, row)] for name, row in zip(images.classes, counts.tolist(), strict=True)]
    return [["class", *columns], *lines]
