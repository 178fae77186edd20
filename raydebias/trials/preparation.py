"""Prepares a plan's data, says what it found, and refuses data that a study cannot use."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import corners
from raydebias.config.sections import GROUP_OBJECTIVES, DataSpec, ModelSpec, Objective, ProxySpec
from raydebias.data import sources
from raydebias.data.dataset import POOLED, Dataset
from raydebias.data.description import data_warnings, describe_data, describe_values
from raydebias.data.listing import refuse
from raydebias.data.pictures import Crop
from raydebias.data.readers.choose import takes_bias_ratio
from raydebias.data.stored_data import StoredData
from raydebias.errors import InputError
from raydebias.models.choice import centre_crop, describe_model
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.saved import save_backbone
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.store.folder import Folder
from raydebias.training.features import encoded
from raydebias.trials.choices import Recorded, is_heads, resolve, selects
from raydebias.trials.known_bias import FEWEST_MARKS, is_marked, known_values, with_spread_bias


@dataclasses.dataclass(frozen=True)
class Prepared:
    """The studies that can run, and by each one's name its data, and its resolved model and proxy."""

    plan: Plan
    datasets: dict[str, Dataset]
    models: dict[str, ModelSpec]
    proxies: dict[str, ProxySpec]
    objective: Objective


class Inputs(NamedTuple):
    trained: Dataset  # What the part of the model that trains takes: pixels, or a frozen backbone's features.
    features: Dataset  # What ridge proxies read. Without them, the same again.


def recipe(study: StudySpec) -> tuple[DataSpec, Crop | None]:
    """All that a study's prepared data depends on."""
    return study.data, centre_crop(study.model) if study.data.resize == "crop" else None


def prepare_data(
    plan: Plan, recorded: Recorded, began_on: Mapping[str, StoredData], pool: Pool, began_with: Objective | None = None
) -> Prepared:
    """A resumed search keeps the objective that it `began_with`, whatever `auto` stands for now."""
    if len({study.data.bias_ratio for study in plan.studies}) > 1:
        for data in {study.data.source: study.data for study in plan.studies}.values():
            if not takes_bias_ratio(data):
                sources.prepare(data, pool)  # A wrong path is the likelier fault.
                raise InputError(
                    f"{data.source} has the bias that it has, so a matrix cannot vary it. Add --set 'matrix={{}}'."
                )
    stored = {recipe(study): began_on.get(study.name) for study in plan.studies}
    prepared = {(spec, crop): sources.prepare(spec, pool, crop, rows) for (spec, crop), rows in stored.items()}
    objective = began_with or plan.search.objective
    if objective == "auto":
        objective = "group_mean" if all(map(is_marked, prepared.values())) else "blind"
    notes, models, proxies = [], {}, {}
    for study in plan.studies:
        dataset = prepared[recipe(study)]
        if not study.data.skip_unreadable:
            advice = "Mend them, or leave them out with --set data.skip_unreadable=true"
            refuse("These images cannot be read:", dataset.inventory.get("unreadable", ()), advice)
        _check_bias_labels(study, dataset, objective)
        model, proxy = resolve(plan, study, dataset.image_size, objective, recorded)
        notes += [
            f"{describe_data(dataset)} Model: {describe_model(model)}.",
            *describe_values(dataset),
            *data_warnings(dataset),
        ]
        if is_heads(study) and not (model.frozen and proxy.kind == "ridge" and proxy.scored_on == "all_folds"):
            reason = "it needs a frozen backbone and ridge proxies, scored on all folds"
            key = "model.backbone" if not model.frozen else "proxy.kind" if proxy.kind == "gce" else "proxy.scored_on"
            if len({other.label for other in plan.studies}) == 1:
                raise InputError(f"{study.label} cannot run: {reason}. Try --set {key}=auto.")
            notes.append(f"{study.label} is left out: {reason}.")
        else:
            models[study.name], proxies[study.name] = model, proxy
    if plan.search.objective == "auto" and selects(plan):
        own = [dataset for dataset in prepared.values() if dataset.inventory and known_values(dataset)]
        notes += [_describe_objective(objective, dataset) for dataset in own]
    for note in dict.fromkeys(notes):
        log.info("%s", note)
    studies = [
        dataclasses.replace(study, reads_bias=objective in GROUP_OBJECTIVES) if is_heads(study) else study
        for study in plan.studies
        if study.name in models
    ]
    datasets = {study.name: prepared[recipe(study)] for study in studies}
    return Prepared(dataclasses.replace(plan, studies=studies), datasets, models, proxies, objective)


def _describe_objective(objective: Objective, dataset: Dataset) -> str:
    if objective != "blind":
        return "Your bias values steer the search. To select without them: --set search.objective=blind"
    if (dataset.bias_or_unknown(POOLED) < 0).any():
        return (
            f"Too few bias values are known to be used: mark at least {FEWEST_MARKS} images of each of two values, "
            f"and {FEWEST_MARKS} that differ in value from the others of their class."
        )
    return "The bias column does not steer the search. To select by it: --set search.objective=group_mean"


def model_inputs(prepared: Prepared, out: Folder, spreads: bool, pool: Pool) -> dict[str, Inputs]:
    """Each study's data as its jobs take it. A frozen backbone is stored in `out`."""
    inputs, load = {}, functools.lru_cache(1)(FrozenBackbone)
    for study in prepared.plan.studies:
        dataset = features = prepared.datasets[study.name]
        model, proxy = prepared.models[study.name], prepared.proxies[study.name]
        for split in () if model.frozen else (POOLED, "test"):
            dataset.gather(split, pool)
        if model.frozen or proxy.kind == "ridge":
            backbone = load(model.backbone, tuple(dataset.info["shape"]), model.input_size)
            features = encoded(dataset, backbone, next(corners(study.tree["train"]))["precision"], pool)
        if model.frozen:
            dataset = features
            save_backbone(out, backbone)
        if spreads and _reads_bias(study, dataset, proxy, prepared.objective):
            dataset = with_spread_bias(dataset)
        inputs[study.name] = Inputs(dataset, dataset if model.frozen or proxy.kind != "ridge" else features)
    torch.cuda.empty_cache()  # The trials need the card next.
    return inputs


def _reads_bias(study: StudySpec, dataset: Dataset, proxy: ProxySpec, objective: Objective) -> bool:
    """Whether unknown bias values must be filled in. Without folds, a split that is read and complete is enough."""
    read = {"train"} if study.reads_bias else set()
    read |= {"val"} if objective in GROUP_OBJECTIVES else set()
    if read and proxy.scored_on != "val":
        return True
    return any((bias := dataset.bias(split)) is None or bool((bias < 0).any()) for split in read)


def _check_bias_labels(study: StudySpec, dataset: Dataset, objective: Objective) -> None:
    if not study.reads_bias and objective not in GROUP_OBJECTIVES:
        return
    if known_values(dataset) > (dataset.bias_or_unknown(POOLED) < 0).any():  # Spreading needs two values.
        return
    lack = f"{study.data.source} has {'only one value' if known_values(dataset) else 'none'} in training and validation"
    if study.reads_bias:
        raise InputError(f"methods.{study.label} reads bias labels, and {lack}. `raydebias audit` helps to mark some.")
    raise InputError(f"search.objective: {objective} reads bias labels, and {lack}. Use blind.")
