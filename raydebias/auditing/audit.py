"""Runs an audit and writes its page and lists."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raydebias.auditing.gallery import Rows, gallery
from raydebias.auditing.lists import conflicts, write_lists
from raydebias.auditing.slices import Slices, find_slices, marking_order
from raydebias.config.plan import Plan
from raydebias.config.sections import TrainSpec
from raydebias.data import sources
from raydebias.data.dataset import SPLITS, Dataset
from raydebias.errors import RunError
from raydebias.launch.addresses import job_address
from raydebias.launch.cluster import Cluster
from raydebias.models.choice import describe_model
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.report.findings import STATEMENTS, describe_spread, explain
from raydebias.report.private_paths import private_folders
from raydebias.report.render import render
from raydebias.selection.cues import Cue, find_cues
from raydebias.selection.folds import ENOUGH_HARD_IMAGES
from raydebias.selection.pick import FEWEST_HARD_IMAGES, FOUND, shortcut_state
from raydebias.store import layout, ownership
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.manifest import ProxySummary, Shortcut
from raydebias.training.features import encoded, remembered_backbone
from raydebias.training.hardware import choose_device
from raydebias.trials.choices import resolve
from raydebias.trials.known_bias import known_values, with_spread_bias
from raydebias.trials.preparation import data_warnings, describe_data, describe_values, recipe

MOST_TO_MARK = 1000
SENTENCES, ECHO = 4, 2 / 3


@dataclass(frozen=True)
class Audit:
    name: str
    about: str
    shortcut: Shortcut
    findings: list[str]
    cues: list[Cue]
    warnings: list[str]
    counts: list[list[str]]
    faults: dict[str, list[str]]
    commands: list[str]  # To run once corrections are saved.
    summary: dict[str, Any]  # audit.json


def audit(plan: Plan, out: Folder, settings: list[str], device: str) -> Audit:
    """`settings` are the `--set` values that the next command must repeat."""
    study, train = plan.studies[0], TrainSpec(**plan.studies[0].tree["train"])
    out.check_writable()
    ownership.check_own(out, ownership.AUDIT)
    chosen = choose_device(plan.resources.device if device == "auto" else device)
    resources = plan.resources.model_copy(update={"gpus": 0} if device == "cpu" else {})
    # A card that was named is this machine's. Otherwise the GPUs of a cluster that is joined may encode.
    with contextlib.ExitStack() as stack:
        address = "local" if job_address(None) else None
        pool = Pool(device) if device.startswith("cuda") else stack.enter_context(Cluster(address, resources))
        spec, crop = recipe(study)
        dataset = inputs = sources.prepare(spec, pool, crop)
        model, proxy = resolve(plan, study, dataset.image_size, "blind", {})
        log.info("Looking for a shortcut with %s.", describe_model(model))
        if model.frozen or proxy.kind == "ridge":
            inputs = encoded(dataset, remembered_backbone(dataset, model), train.precision, pool)
    try:
        # An MLP's steps are too short to share. Where torch was imported first, its other threads would only spin.
        with _threads(1 if model.backbone == "mlp" and proxy.kind == "gce" else torch.get_num_threads()):
            slices = find_slices(inputs, model, proxy, train, DistContext(chosen))
    except RunError as error:
        raise RunError(str(error).replace("train.lr", "proxy.lr")) from error
    cues, rows, judged = find_cues(dataset, slices.folds.numpy()), Rows(dataset), len(slices.folds)
    shortcut, findings = _findings(cues, slices.summary)
    if known_values(dataset) > 1 and (spread := with_spread_bias(inputs).info.get("spread")):
        findings.append(describe_spread(spread))
    copies = dataset.inventory.get("duplicates", [])
    faults = {
        "Unreadable files": dataset.inventory.get("unreadable", []),
        "Sets of duplicates": [" = ".join(f"{c['name']} ({c['split']})" for c in same) for same in copies],
    }
    to_mark = marking_order(slices, rows.labels[:judged], rows.bias[:judged] >= 0)[:MOST_TO_MARK]
    lists = write_lists(out, rows, slices, to_mark, study.data)
    warnings = [*data_warnings(dataset), *_cautions(slices, lists[layout.SUSPECTS])]
    summary = {
        "shortcut": shortcut,
        "cues": [{"name": cue.name, "accuracy": cue.accuracy, "sentence": cue.sentence} for cue in cues],
        "findings": findings,
        "suspect_labels": int(slices.suspects.sum()),
        "page": f"{out}/{layout.AUDIT}",
        "lists": lists,
        "warnings": warnings,
    }
    commands = _commands(study.data.source, settings, out) if dataset.inventory else []
    about, counts = " ".join([describe_data(dataset), *describe_values(dataset)[1:]]), _counts(rows, slices)
    found = Audit(plan.data_name, about, shortcut, findings, cues, warnings, counts, faults, commands, summary)
    pictures = gallery(rows, slices, to_mark) | {"key": digest(study.data.source), "editable": bool(commands)}
    private = private_folders([study.data.model_dump()], rows.listed_names)
    out.write_json(layout.AUDIT_SUMMARY, summary)  # First, since the folder is known by it.
    out.write(layout.AUDIT, render("audit.html", private, audit=found, gallery=pictures))
    return found


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _findings(cues: list[Cue], proxy: ProxySummary) -> tuple[Shortcut, list[str]]:
    # One sentence for each kind of cue, so that three of brightness do not hide one of the camera.
    kinds = {
        cue.name.split(" in the ")[0].split(" at the ")[0].split(" of the ")[0]: cue
        for cue in reversed(cues)
        if cue.sentence
    }
    named = sorted(kinds.values(), key=lambda cue: (cue.renames_class, -cue.accuracy))
    # A far weaker cue mostly echoes the strongest, as a corner does the colour of a whole picture. The table has it.
    strong = [cue for cue in named if cue.one_class or cue.accuracy >= ECHO * named[0].accuracy]
    sentences = [str(cue.sentence) for cue in strong[:SENTENCES]]
    if all(cue.renames_class for cue in named):
        return shortcut_state(proxy), [f"{STATEMENTS[shortcut_state(proxy)]} {explain(proxy)}", *sentences]
    lead = f"{STATEMENTS[FOUND]} Unless such a cue is what defines your classes, a model may lean on it."
    if shortcut_state(proxy) == FOUND:
        return FOUND, [*sentences, lead, explain(proxy)]
    return FOUND, [*sentences, f"{lead} The proxies do not prove that this backbone does."]


def _cautions(slices: Slices, suspects_list: str) -> list[str]:
    summary, doubted = slices.summary, int(slices.suspects.sum())
    cautions = []
    if doubted:
        cautions.append(f"Labels that look wrong: {doubted:,}. {suspects_list} lists them: change or confirm each.")
    cautions += [
        "Images that contradict a shortcut may be mislabelled too. Check them: debiasing gives them more weight."
    ]
    if summary.proxies:
        return cautions
    if summary.hard_train < FEWEST_HARD_IMAGES:
        cautions.append(
            f"Too few images contradict the shortcut to search on: training needs {FEWEST_HARD_IMAGES}. "
            "Collect more like them."
        )
    elif summary.hard_train + summary.hard_val < ENOUGH_HARD_IMAGES:
        cautions.append("Few images contradict the shortcut, so the choice between close trials is noisy.")
    return cautions


def _commands(source: str, settings: list[str], out: Folder) -> list[str]:
    given = [text for text in settings if text.partition("=")[0].strip() != "data.corrections"]
    corrections = next((text for text in settings if text not in given), f"data.corrections={layout.CORRECTIONS}")
    shown = Path(source).relative_to(Path.cwd()) if Path.cwd() in Path(source).parents else source
    words = ["--data", str(shown), *(word for text in (*given, corrections) for word in ("--set", text))]
    again = ["raydebias", "audit", *words, "--out", str(out)]
    return [shlex.join(again), shlex.join(["raydebias", "tune", "--space", "own_images", *words])]


def _counts(rows: Rows, slices: Slices) -> list[list[str]]:
    dataset: Dataset = rows.dataset
    sides = (*map(dataset.labels, SPLITS), rows.labels[conflicts(rows, slices)], rows.labels[slices.suspects])
    counts = torch.stack([torch.bincount(labels, minlength=len(dataset.classes)) for labels in sides], dim=1)
    lines = [[name, *map(str, row)] for name, row in zip(dataset.classes, counts.tolist(), strict=True)]
    return [["class", *SPLITS, "contradicting", "suspect labels"], *lines]
