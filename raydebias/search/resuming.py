"""Whether a new command may add to a folder's studies, and their manifest once it has."""

import platform
from importlib.metadata import version
from typing import Any

from raydebias.config.document import PATH_KEYS
from raydebias.config.plan import Plan, StudySpec, portable_name
from raydebias.config.ranges import Tree, describe, is_choice, is_range, join, searched_keys
from raydebias.errors import InputError
from raydebias.methods.registry import code_digest
from raydebias.store import layout
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.manifest import Command, DatasetSummary, Manifest, StudyEntry, read_manifest
from raydebias.store.output import Output
from raydebias.trials.choices import Choice, Recorded
from raydebias.trials.preparation import Inputs, Prepared

PACKAGES = ("raydebias", "torch", "ray", "optuna", "timm", "numpy")
# Files may move. The fingerprint says whether they are still the same data.
_LOCATIONS = (*PATH_KEYS, "data.skip_unreadable", "data.skip_unlabelled", "data.layout")


def _settings(study: StudySpec) -> Tree:
    sections = {name: getattr(study, name).model_dump() for name in ("data", "model", "proxy")}
    return sections | {"methods": {study.label: {"method": portable_name(study.method), **study.tree}}}


def _same(old: Any, new: Any) -> bool:
    """Equal, but for keys that a later release added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _same(value, new[key]) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return old == new


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if key in _LOCATIONS or _same(old, new):
        return []
    groups = all(isinstance(node, dict) and not is_range(node) and not is_choice(node) for node in (old, new))
    if groups and old.get("kind") == new.get("kind"):
        return [line for name in old if name in new for line in _differences(old[name], new[name], join(key, name))]
    return [f"{key}: was {describe(old)}, now {describe(new)}"]


def _refuse(out: Folder, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"\n  {line}" for line in dict.fromkeys(differences))
        raise InputError(
            f"{out} holds runs that would not be comparable with these:{listed}\n"
            "Undo the change to resume, or use another --out to search afresh. Cached images are not read again."
        )


def current_manifest(out: Folder, plan: Plan) -> Manifest | None:
    """The folder's, in which studies that have only failed, under code that has since been edited, are to restart."""
    if (manifest := read_manifest(out)) is None:
        return None
    codes = {portable_name(study.method): code_digest(study.method) for study in plan.studies}
    edited = {
        name: entry for name, entry in manifest.studies.items() if codes.get(entry.method) not in (None, entry.code)
    }
    if edited:
        rows = [*Output(str(out)).trials, *Output(str(out)).results]
        fruitful = {row["label"] for row in rows if not row["error"] and row.get("state") != "running"}
        planned = {study.label for study in plan.studies}
        for name, entry in edited.items():
            failed = entry.code or any(row["label"] == entry.label and row["error"] for row in rows)
            if failed and entry.label in planned - fruitful:
                manifest.restart = [*manifest.restart, name]
                entry.winner, entry.code = None, codes[entry.method]
                own = f"{entry.method}."
                manifest.defaults = {key: value for key, value in manifest.defaults.items() if not key.startswith(own)}
    return manifest


def check_settings(manifest: Manifest | None, plan: Plan, command: str, out: Folder) -> None:
    if manifest is None:
        return
    if manifest.command != command:
        raise InputError(f"{out} was written by `raydebias {manifest.command}`. Use another --out.")
    old, new = manifest.space, plan.space
    differences = []
    if set(old["matrix"]) != set(new["matrix"]):
        differences.append(f"matrix keys: were {describe(list(old['matrix']))}, now {describe(list(new['matrix']))}")
    shared = {name: old[name] for name in ("data", "model", "proxy")}
    shared["search"] = {key: old["search"][key] for key in ("objective", "seed")}
    if new["search"]["objective"] == manifest.objective:  # What `auto` stood for.
        del shared["search"]["objective"]
    differences += [line for line in _differences(shared, new) if line.partition(":")[0] not in new["matrix"]]
    for study in plan.studies:
        same_label = [(name, entry) for name, entry in manifest.studies.items() if entry.label == study.label]
        if command == "train" and not same_label:
            differences.append(f"method: was {next(iter(manifest.studies))}, now {study.label}")
        # A new cell must use the settings of its label's other cells, or the table would mix them.
        for name, entry in same_label[:1]:
            if name in manifest.restart:
                continue
            if entry.code not in (None, code_digest(study.method)):
                differences.append(f"methods.{study.label}: the code of {portable_name(study.method)} has been edited")
            varied = {*study.cell, *(f"methods.{study.label}.{key}" for key in study.cell)}
            lines = _differences(entry.settings, _settings(study))
            differences += [line for line in lines if line.partition(":")[0] not in varied]
    _refuse(out, differences)


def choices(manifest: Manifest | None) -> Recorded:
    entries = manifest.studies.values() if manifest else ()
    return {digest(entry.cell): Choice(entry.model, entry.proxy_kind, entry.scored_on) for entry in entries}


def updated(before: Manifest | None, prepared: Prepared, inputs: dict[str, Inputs], command: Command) -> Manifest:
    """The manifest with this plan's studies in it. Studies that the plan leaves out stay as they are."""
    plan = prepared.plan
    empty: Tree = {"command": command, "studies": {}, "datasets": {}, "precision": None, "hardware": None}
    current = {
        "format": layout.STUDY_FORMAT,
        "name": plan.name,
        "space": plan.space,
        "objective": prepared.objective,
        "defaults": plan.defaults,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
    }
    manifest = Manifest(**(before.as_dict() if before else empty) | current)
    for study in plan.studies:
        dataset, old = inputs[study.name].trained, manifest.studies.get(study.name)
        if not ((known := manifest.datasets.get(dataset.fingerprint)) and known.spread):
            manifest.datasets[dataset.fingerprint] = DatasetSummary(**dataset.info)
        same_cell = (other.proxy for other in manifest.studies.values() if other.cell == study.cell)
        current = {
            "proxy": next(same_cell, digest(dataset.fingerprint, study.model, study.proxy)),
            "proxy_kind": prepared.proxies[study.name].kind,
            "scored_on": prepared.proxies[study.name].scored_on,
            "label": study.label,
            "method": portable_name(study.method),
            "code": code_digest(study.method),
            "cell": study.cell,
            "reads_bias": study.reads_bias,
            "searched": searched_keys(study.tree),
            "budget": study.budget(plan.search) if command == "tune" else 0,
            "final_seeds": max(old.final_seeds if old else 0, plan.search.final_seeds),
            "fingerprint": dataset.fingerprint,
            "settings": _settings(study),
        }
        empty = {"winner": None, "model": prepared.models[study.name].model_dump()}
        manifest.studies[study.name] = StudyEntry(**(old.as_dict() if old else empty) | current)
    return manifest
