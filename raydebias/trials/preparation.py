"""Prepares a plan's data, says what it found, and refuses data that a study cannot use."""

from collections.abc import Mapping
from dataclasses import dataclass

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.sections import GROUP_OBJECTIVES, DataSpec, Objective
from raydebias.data import sources
from raydebias.data.dataset import POOLED, Dataset
from raydebias.data.description import data_warnings, describe_data, describe_values
from raydebias.data.listing import refuse
from raydebias.data.pictures import Crop
from raydebias.data.readers.choose import takes_bias_ratio
from raydebias.data.stored_data import StoredData
from raydebias.errors import InputError
from raydebias.models.choice import centre_crop, describe_model
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.store.manifest import Manifest
from raydebias.trials.known_bias import FEWEST_MARKS, is_marked, known_values
from raydebias.trials.resolve import DataFacts, Resolved, resolve, selects
from raydebias.wording.preparation import describe_left_out, describe_objective


@dataclass(frozen=True)
class Prepared:
    resolved: Resolved
    datasets: dict[str, Dataset]  # By each study's name.


def recipe(study: StudySpec) -> tuple[DataSpec, Crop | None]:
    """All that a study's prepared data depends on."""
    crop = centre_crop(study.model) if study.data.resize == "crop" else None
    return study.data, crop


def prepare_data(plan: Plan, stored: Manifest | None, began_on: Mapping[str, StoredData], pool: Pool) -> Prepared:
    """`began_on` has the rows that each stored study keeps."""
    _check_matrix(plan, pool)
    rows = {recipe(study): began_on.get(study.name) for study in plan.studies}
    by_recipe = {}
    for spec, crop in rows:
        by_recipe[spec, crop] = sources.prepare(spec, pool, crop, rows[spec, crop])
        if not spec.skip_unreadable:
            advice = "Mend them, or leave them out with --set data.skip_unreadable=true"
            refuse("These images cannot be read:", by_recipe[spec, crop].inventory.get("unreadable", ()), advice)
    facts = {key: DataFacts(dataset.image_size, is_marked(dataset)) for key, dataset in by_recipe.items()}
    resolved = resolve(plan, {study.name: facts[recipe(study)] for study in plan.studies}, stored)
    datasets = {study.name: by_recipe[recipe(study)] for study in resolved.plan.studies}
    for study in plan.studies:
        _check_bias_labels(study, by_recipe[recipe(study)], resolved.objective)
    for note in dict.fromkeys(_notes(resolved, datasets)):
        log.info("%s", note)
    return Prepared(resolved, datasets)


def _check_matrix(plan: Plan, pool: Pool) -> None:
    if len({study.data.bias_ratio for study in plan.studies}) == 1:
        return
    for data in {study.data.source: study.data for study in plan.studies}.values():
        if not takes_bias_ratio(data):
            sources.prepare(data, pool)  # A wrong path is the likelier fault.
            raise InputError(
                f"{data.source} has the bias that it has, so a matrix cannot vary it. Add --set 'matrix={{}}'."
            )


def _check_bias_labels(study: StudySpec, dataset: Dataset, objective: Objective) -> None:
    if not study.reads_bias and objective not in GROUP_OBJECTIVES:
        return
    values = known_values(dataset)
    needed = 2 if _has_gaps(dataset) else 1  # Spreading needs two values.
    if values >= needed:
        return
    lack = f"{study.data.source} has {'only one value' if values else 'none'} in training and validation"
    if study.reads_bias:
        raise InputError(f"methods.{study.label} reads bias labels, and {lack}. `raydebias audit` helps to mark some.")
    raise InputError(f"search.objective: {objective} reads bias labels, and {lack}. Use blind.")


def _has_gaps(dataset: Dataset) -> bool:
    return bool((dataset.bias_or_unknown(POOLED) < 0).any())


def _notes(resolved: Resolved, datasets: dict[str, Dataset]) -> list[str]:
    notes = []
    for name, dataset in datasets.items():
        notes.append(f"{describe_data(dataset)} Model: {describe_model(resolved.choices[name].model)}.")
        notes += describe_values(dataset)
        notes += data_warnings(dataset)
    notes += [describe_left_out(label, need) for label, need in resolved.left_out.items()]
    if resolved.plan.search.objective == "auto" and selects(resolved.plan):
        for dataset in datasets.values():
            if dataset.inventory and known_values(dataset):
                notes.append(describe_objective(resolved.objective, _has_gaps(dataset), FEWEST_MARKS))
    return notes
