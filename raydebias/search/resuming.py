"""Whether a new command may add to a folder's studies, and their manifest once it has."""

import contextlib
import copy
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from raydebias.config.document import PATH_KEYS, Document
from raydebias.config.plan import Plan, StudySpec, portable_name
from raydebias.config.ranges import Tree, describe, is_group, join, searched_keys
from raydebias.errors import InputError
from raydebias.learners.registry import final_runs, find_learner
from raydebias.methods.registry import code_digest
from raydebias.store import layout
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.output import Command, Manifest, Output, StudyEntry, read_manifest
from raydebias.trials.inputs import Examined, steering_digest
from raydebias.trials.resolve import Resolved

PACKAGES = ("raydebias", "torch", "ray", "optuna", "timm", "numpy")
# Files may move. The fingerprint says whether they are still the same data.
_LOCATIONS = (*PATH_KEYS, "data.skip_unreadable", "data.skip_unlabelled", "data.layout")
# Unset, these give the model that false gives, wherever false is not refused.
_FALSE_UNLESS_SET = ("model.pretrained", "model.frozen")


def _settings(study: StudySpec) -> Tree:
    sections = {name: getattr(study, name).model_dump() for name in ("data", "model", "proxy")}
    return sections | {"methods": {study.label: {"method": portable_name(study.method), **study.tree}}}


def _differences(old: Any, new: Any, key: str) -> dict[str, str]:
    """By dotted key."""
    if key in _LOCATIONS or old == new:
        return {}
    if key in _FALSE_UNLESS_SET and not old and not new:
        return {}
    if not is_group(old) or not is_group(new) or old.get("kind") != new.get("kind"):
        return {key: f"was {describe(old)}, now {describe(new)}"}
    found: dict[str, str] = {}
    for name in old | new:
        found |= _differences(old.get(name, "unset"), new.get(name, "unset"), join(key, name))
    return found


def current_manifest(out: Folder, methods: Mapping[str, str]) -> Manifest | None:
    """The folder's, in which studies that have only failed, under code that has since been edited, are to restart."""
    manifest = read_manifest(out)
    if manifest is None:
        return None
    codes = {}
    for method in methods.values():
        with contextlib.suppress(InputError):  # Planning names the fault, with its line.
            codes[portable_name(method)] = code_digest(method)
    edited = {
        name: entry for name, entry in manifest.studies.items() if codes.get(entry.method) not in (None, entry.code)
    }
    if not edited:
        return manifest
    output = Output(str(out))
    rows = output.trials + output.results
    fruitful = {row["label"] for row in rows if not row["error"] and row.get("state") != "running"}
    failed = {row["label"] for row in rows if row["error"]}
    fruitless = methods.keys() - fruitful
    for name, entry in edited.items():
        # Code whose digest is not known may be unedited, so only a failure is reason to start again.
        if entry.label in fruitless and (entry.code or entry.label in failed):
            manifest.restart = [*manifest.restart, name]
            entry.winner = None
            entry.code = codes[entry.method]
            own = f"{entry.method}."
            manifest.defaults = {key: value for key, value in manifest.defaults.items() if not key.startswith(own)}
    return manifest


def check_settings(manifest: Manifest | None, plan: Plan, command: str, out: Folder) -> None:
    if manifest is None:
        return
    if manifest.command != command:
        raise InputError(f"{out} was written by `raydebias {manifest.command}`. Use another --out.")
    changes = changed_settings(manifest, plan)
    if changes:
        listed = "".join(f"\n  {line}" for line in changes)
        raise InputError(
            f"{out} holds runs that would not be comparable with these:{listed}\n"
            "Undo the change to resume, or use another --out to search afresh. Cached images are not read again."
        )


def changed_settings(manifest: Manifest, plan: Plan) -> list[str]:
    """A line for each reason why the plan's runs would not be comparable with the stored ones."""
    changes = list(_shared_changes(manifest, plan.space).items())
    for study in plan.studies:
        changes += _study_changes(manifest, study).items()
    return [f"{key}: {change}" for key, change in dict.fromkeys(changes)]


def _shared_changes(manifest: Manifest, new: Tree) -> dict[str, str]:
    old = manifest.space
    changes = {}
    if set(old["matrix"]) != set(new["matrix"]):
        changes["matrix keys"] = f"were {describe(list(old['matrix']))}, now {describe(list(new['matrix']))}"
    for section in ("data", "model", "proxy"):
        changes |= _differences(old[section], new[section], section)
    if new["search"]["objective"] != manifest.objective:  # What `auto` stood for is no change.
        changes |= _differences(old["search"]["objective"], new["search"]["objective"], "search.objective")
    changes |= _differences(old["search"]["seed"], new["search"]["seed"], "search.seed")
    return {key: change for key, change in changes.items() if key not in new["matrix"]}


def _study_changes(manifest: Manifest, study: StudySpec) -> dict[str, str]:
    """A new cell must use the settings of its label's other cells, or the table would mix them."""
    name = next((name for name, entry in manifest.studies.items() if entry.label == study.label), None)
    if name is None and manifest.command == "train":
        return {"method": f"was {next(iter(manifest.studies))}, now {study.label}"}
    if name is None or name in manifest.restart:
        return {}
    entry = manifest.studies[name]
    changes = {}
    if entry.code not in (None, code_digest(study.method)):
        changes[f"methods.{study.label}"] = f"the code of {portable_name(study.method)} has been edited"
    changes |= _differences(entry.settings, _settings(study), "")
    varied = set(study.cell) | {f"methods.{study.label}.{key}" for key in study.cell}
    return {key: change for key, change in changes.items() if key not in varied}


def updated(before: Manifest | None, resolved: Resolved, inputs: dict[str, Examined], command: Command) -> Manifest:
    """The manifest with this plan's studies in it. Studies that the plan leaves out stay as they are."""
    plan = resolved.plan
    if before:
        kept = before.as_dict()
    else:
        kept = {
            "command": command,
            "studies": {},
            "datasets": {},
            "precision": None,
            "hardware": None,
            "spreads_bias": True,
        }
    current = {
        "format": layout.STUDY_FORMAT,
        "name": plan.name,
        "space": plan.space,
        "shipped": plan.shipped,
        "objective": resolved.objective,
        "defaults": plan.defaults,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
    }
    manifest = Manifest(**kept | current)
    for study in plan.studies:
        summary = inputs[study.name].dataset.summary
        known = manifest.datasets.get(summary.fingerprint)
        if known is None or not known.spread:
            manifest.datasets[summary.fingerprint] = summary
        model, proxy = resolved.choices[study.name]
        old = manifest.studies.get(study.name)
        if old:
            kept = old.as_dict()
        else:
            seeded = find_learner(study.method).seeded
            kept = {"winner": None, "model": model.model_dump(), "final_seeds": 0, "seeded": seeded}
        same_cell = (other.proxy for other in manifest.studies.values() if other.cell == study.cell)
        current = {
            "proxy": next(
                same_cell, digest(summary.fingerprint, study.model, study.proxy, inputs[study.name].examination_key)
            ),
            "proxy_kind": proxy.kind,
            "scored_on": proxy.scored_on,
            "examination": inputs[study.name].examination_key,
            "patch_kinds": steering_digest(study, summary.classes),
            "label": study.label,
            "method": portable_name(study.method),
            "code": code_digest(study.method),
            "cell": study.cell,
            "reads_bias": study.reads_bias,
            "searched": searched_keys(study.tree),
            "budget": study.budget(plan.search) if command == "tune" else 0,
            "final_seeds": max(kept["final_seeds"], final_runs(study.method, plan.search.final_seeds)),
            "fingerprint": summary.fingerprint,
            "settings": _settings(study),
        }
        manifest.studies[study.name] = StudyEntry(**kept | current)
    return manifest


def stored_space(given: Document, manifest: Manifest, out: Folder) -> Document | None:
    """None where the user's own file, or another shipped space, is `given`.

    Settings are those that the search ran with. What it left out of the shipped space of its day, such as methods,
    cells or trials, is there again, so that a small first search can grow into the whole one.
    """
    if not given.shipped or not manifest.shipped or given.name != manifest.name:
        return None
    shipped = manifest.shipped
    tree = dict(manifest.space)
    tree["methods"] = shipped["methods"] | tree["methods"]
    tree["matrix"] = _matrix(tree["matrix"], shipped.get("matrix", {}))
    tree["search"] = _search(tree["search"], shipped.get("search", {}), manifest.defaults)
    tree["resources"] = shipped.get("resources", {})
    return Document(given.name, copy.deepcopy(tree), f"{out}/{layout.STUDY}", shipped=shipped)


def _matrix(stored: Tree, shipped: Tree) -> Tree:
    return {key: list(dict.fromkeys(values + shipped.get(key, []))) for key, values in stored.items()}


def _search(stored: Tree, shipped: Tree, defaults: Tree) -> Tree:
    def as_shipped(key: str) -> Any:
        return shipped.get(key, defaults[f"search.{key}"])

    return stored | {
        "trials": max(stored["trials"], as_shipped("trials")),
        "final_seeds": max(stored["final_seeds"], as_shipped("final_seeds")),
        "concurrency": as_shipped("concurrency"),
    }
