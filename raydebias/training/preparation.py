"""Prepares a plan's data, says what it found, and refuses data that a study cannot use."""

import dataclasses

from raydebias.data import sources
from raydebias.data.dataset import Dataset
from raydebias.data.discovery import takes_bias_ratio
from raydebias.data.listing import refuse
from raydebias.errors import InputError
from raydebias.models.choice import chosen_model, describe_model
from raydebias.progress import log
from raydebias.spec.plan import Plan, StudySpec
from raydebias.spec.sections import GROUP_OBJECTIVES, Objective
from raydebias.training.catalog import MethodCatalog

DARKEST = 32


def prepare_data(plan: Plan) -> dict[str, Dataset]:
    """Each study's dataset, by the study's name."""
    if len({study.data.bias_ratio for study in plan.studies}) > 1:
        for data in {study.data.source: study.data for study in plan.studies}.values():
            if not takes_bias_ratio(data):
                sources.prepare(data)  # A wrong path is the likelier fault.
                raise InputError(
                    f"{data.source} has the bias that it has, so a matrix cannot vary it. Add --set 'matrix={{}}'."
                )
    prepared = {spec: sources.prepare(spec) for spec in dict.fromkeys(study.data for study in plan.studies)}
    notes = []
    for study in plan.studies:
        dataset = prepared[study.data]
        if not study.data.skip_unreadable:
            advice = "Mend them, or leave them out with --set data.skip_unreadable=true"
            refuse(f"These images cannot be read. {advice}:", dataset.findings.get("unreadable", ()))
        _check_bias_labels(study, dataset, plan.search.objective)
        model = chosen_model(study.model, dataset.image_size)
        for key, reason in MethodCatalog().conflicts(dataclasses.replace(study, model=model)):
            advice = "To train it all: --set 'model={backbone: resnet18.a1_in1k, pretrained: true}'"
            raise InputError(f"{key}: for these images `auto` is {describe_model(model)}, and {reason} {advice}")
        notes += [f"{describe_data(dataset)} Model: {describe_model(model)}.", *data_warnings(dataset)]
    for note in dict.fromkeys(notes):
        log.info("%s", note)
    return {study.name: prepared[study.data] for study in plan.studies}


def describe_data(dataset: Dataset) -> str:
    sizes, side = dataset.info["sizes"], dataset.image_size
    return (
        f"{sizes['train']:,} training, {sizes['val']:,} validation and {sizes['test']:,} test images "
        f"of {len(dataset.classes)} classes, at {side}×{side}."
    )


def data_warnings(dataset: Dataset) -> list[str]:
    found = dataset.findings
    sets = found.get("duplicates", [])

    def differing(key: str) -> list[str]:
        return [" = ".join(copy["name"] for copy in same[:3]) for same in sets if len({copy[key] for copy in same}) > 1]

    kinds = {
        "Unreadable images are left out": found.get("unreadable"),
        "The same picture stands in two of your splits, which flatters the scores": differing("split"),
        "The same picture has two labels": differing("label"),
        "An id stands in two of your splits, which flatters the scores": found.get("straddling_ids"),
        "A class has no training images": found.get("untrained_classes"),
    }
    warnings = [f"{text} ({len(cases):,} in all): {cases[0]}" for text, cases in kinds.items() if cases]
    if found.get("brightest", 255) < DARKEST:
        warnings.append("Every image is nearly black. Deep images are read as 0 to 65535: stretch yours to that range.")
    return warnings


def _check_bias_labels(study: StudySpec, dataset: Dataset, objective: Objective) -> None:
    if study.reads_bias and (dataset.train.bias is None or (dataset.train.bias < 0).any()):
        raise InputError(
            f"methods.{study.label} reads bias labels, and {study.data.source} does not have one "
            "for every training image."
        )
    if objective in GROUP_OBJECTIVES and not dataset.has_bias("val"):
        raise InputError(
            f"search.objective: {objective} reads the validation set's bias labels, "
            f"and {study.data.source} has none. Use blind."
        )
