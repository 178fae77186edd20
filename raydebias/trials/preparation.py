"""Prepares a plan's data, says what it found, and refuses data that a study cannot use."""

from dataclasses import dataclass

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.sections import GROUP_OBJECTIVES, DataSpec, Objective
from raydebias.data.listing import Images, refuse
from raydebias.data.pictures import Crop
from raydebias.data.prepared import Data
from raydebias.data.readers.choose import takes_bias_ratio
from raydebias.data.sources import prepare
from raydebias.data.stored_data import check_data, stored_data
from raydebias.errors import InputError
from raydebias.models.choice import centre_crop, describe_model
from raydebias.pool import Pool
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest
from raydebias.trials.known_bias import FEWEST_MARKS, is_marked, known_values
from raydebias.trials.resolve import DataFacts, Resolved, resolve, selects
from raydebias.wording.preparation import describe_left_out, describe_objective


@dataclass(frozen=True)
class Prepared:
    resolved: Resolved
    data: dict[str, Data]  # By each study's name.

    def notes(self) -> list[str]:
        resolved = self.resolved
        distinct = {id(data): data for data in self.data.values()}
        said = {key: [*data.describe_values(), *data.warnings()] for key, data in distinct.items()}
        notes = []
        for name, data in self.data.items():
            notes += [f"{data.describe()} Model: {describe_model(resolved.choices[name].model)}.", *said[id(data)]]
        notes += [describe_left_out(label, need) for label, need in resolved.left_out.items()]
        if resolved.plan.search.objective == "auto" and selects(resolved.plan):
            for images in (data.pooled for data in distinct.values()):
                if not images.generated and known_values(images):
                    notes.append(describe_objective(resolved.objective, _has_gaps(images), FEWEST_MARKS))
        return list(dict.fromkeys(notes))


def recipe(study: StudySpec) -> tuple[DataSpec, Crop | None]:
    """All that a study's prepared data depends on."""
    crop = centre_crop(study.model) if study.data.resize == "crop" else None
    return study.data, crop


def prepare_data(plan: Plan, stored: Manifest | None, out: Folder, pool: Pool) -> Prepared:
    _check_matrix(plan, pool)
    began_on = stored_data(stored, plan, out)
    rows = {recipe(study): began_on.get(study.name) for study in plan.studies}
    by_recipe = {}
    for spec, crop in rows:
        by_recipe[spec, crop] = prepare(spec, pool, crop, rows[spec, crop])
        if not spec.skip_unreadable:
            advice = "Mend them, or leave them out with --set data.skip_unreadable=true"
            refuse("These images cannot be read:", by_recipe[spec, crop].images.unreadable, advice)
    facts = {key: DataFacts(data.images.framing.size, is_marked(data.pooled)) for key, data in by_recipe.items()}
    resolved = resolve(plan, {study.name: facts[recipe(study)] for study in plan.studies}, stored)
    for study in plan.studies:
        _check_bias_labels(study, by_recipe[recipe(study)].pooled, resolved.objective)
        if stored:
            check_data(stored, study, by_recipe[recipe(study)])
    return Prepared(resolved, {study.name: by_recipe[recipe(study)] for study in resolved.plan.studies})


def _check_matrix(plan: Plan, pool: Pool) -> None:
    if len({study.data.bias_ratio for study in plan.studies}) == 1:
        return
    for data in {study.data.source: study.data for study in plan.studies}.values():
        if not takes_bias_ratio(data.source):
            prepare(data, pool)  # A wrong path is the likelier fault.
            raise InputError(
                f"{data.source} has the bias that it has, so a matrix cannot vary it. Add --set 'matrix={{}}'."
            )


def _check_bias_labels(study: StudySpec, images: Images, objective: Objective) -> None:
    if not study.reads_bias and objective not in GROUP_OBJECTIVES:
        return
    values = known_values(images)
    needed = 2 if _has_gaps(images) else 1  # Spreading needs two values.
    if values >= needed:
        return
    lack = f"{study.data.source} has {'only one value' if values else 'none'} in training and validation"
    if study.reads_bias:
        raise InputError(f"methods.{study.label} reads bias labels, and {lack}. `raydebias audit` helps to mark some.")
    raise InputError(f"search.objective: {objective} reads bias labels, and {lack}. Use blind.")


def _has_gaps(images: Images) -> bool:
    return bool((images.bias < 0).any())
