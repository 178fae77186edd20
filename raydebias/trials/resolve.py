"""The one place that says what `auto` stands for: in the objective, and in each study's model and proxy.

A setting that the outcome would ignore is refused. Only `train.precision` waits, for the device that trains.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import searched_keys
from raydebias.config.resolved import ResolvedModel, ResolvedProxy
from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.errors import InputError
from raydebias.learners.registry import find_learner
from raydebias.models.choice import USUAL_HEAD_WIDTH, describe_model, fitted_model
from raydebias.selection.proxies.registry import PROXIES, ignored_settings
from raydebias.store.manifest import Manifest, StudyEntry
from raydebias.trials.catalog import MethodCatalog, needs_pixels


class DataFacts(NamedTuple):
    """All that `auto` depends on in a study's data."""

    side: int
    marked: bool  # Someone gave enough bias values to be used.


class Choice(NamedTuple):
    model: ResolvedModel
    proxy: ResolvedProxy


@dataclass(frozen=True)
class Resolved:
    plan: Plan  # With the studies that can run.
    objective: Objective
    choices: dict[str, Choice]  # By each study's name.
    left_out: dict[str, str]  # For each label that cannot run, what it needs.
    undecided: frozenset[str]  # Studies that ignore nothing until `with_ignored` is told what their images show.


def resolve(plan: Plan, facts: Mapping[str, DataFacts], stored: Manifest | None) -> Resolved:
    """`facts` has each study's. A `stored` search keeps what `auto` stood for when it began."""
    objective = _objective(plan, facts, stored)
    entries = list(stored.studies.values()) if stored else []
    studies = []
    choices = {}
    left_out = {}
    for study in plan.studies:
        choice = _choice(plan, study, facts[study.name].side, objective, entries)
        _refuse_incompatible(study, choice)
        if objective == "target":
            _check_target_images(study, choice.proxy)
        learner = find_learner(study.method)
        obstacle = learner.obstacle(*choice)
        if obstacle is None:
            reads_bias = study.reads_bias or (learner.compares_models and objective in GROUP_OBJECTIVES)
            studies.append(dataclasses.replace(study, reads_bias=reads_bias))
            choices[study.name] = choice
        elif any(other.label != study.label for other in plan.studies):
            left_out[study.label] = obstacle.need
        else:
            raise InputError(f"{study.label} cannot run: it needs {obstacle.need}. Try --set {obstacle.setting}.")
    begun = [entry.cell for entry in entries]
    undecided = frozenset(study.name for study in studies if study.model.ignore == "auto" and study.cell not in begun)
    return Resolved(dataclasses.replace(plan, studies=studies), objective, choices, left_out, undecided)


def with_ignored(resolved: Resolved, study: str, names: list[str]) -> Resolved:
    model, proxy = resolved.choices[study]
    choices = resolved.choices | {study: Choice(model.ignoring(names), proxy)}
    return dataclasses.replace(resolved, choices=choices, undecided=resolved.undecided - {study})


def selects(plan: Plan) -> bool:
    """Whether the objective chooses anything: a study, a trial, or a model within a run."""
    if len(plan.studies) > 1:
        return True
    study = plan.studies[0]
    return bool(searched_keys(study.tree)) or find_learner(study.method).compares_models


def _objective(plan: Plan, facts: Mapping[str, DataFacts], stored: Manifest | None) -> Objective:
    if stored:
        return stored.objective
    if plan.search.objective != "auto":
        return plan.search.objective
    if all(study.data.target_images for study in plan.studies):
        return "target"
    return "group_mean" if all(each.marked for each in facts.values()) else "blind"


def _choice(plan: Plan, study: StudySpec, side: int, objective: Objective, entries: list[StudyEntry]) -> Choice:
    for entry in entries:
        if entry.cell == study.cell:
            return Choice(entry.model, _proxy(study, entry.proxy_kind, entry.scored_on))
    in_cell = [other for other in plan.studies if other.cell == study.cell]
    pixels = any(map(needs_pixels, in_cell))
    wanted = study.model
    if wanted.head_width == "auto" and any(find_learner(other.method).needs_hidden_layer for other in in_cell):
        wanted = wanted.model_copy(update={"head_width": USUAL_HEAD_WIDTH})
    ignore = "none" if study.model.ignore == "auto" else study.model.ignore
    model = ResolvedModel(**fitted_model(wanted, side, pixels).model_dump() | {"ignore": ignore})
    kind = study.proxy.kind
    scored_on: str = study.proxy.scored_on
    # A new cell is judged as the stored ones are, or one table would mix two ways.
    alike = [entry for entry in entries if _same_network(entry.model, model) and kind in ("auto", entry.proxy_kind)]
    if kind == "auto":
        kind = alike[0].proxy_kind if alike else _proxy_kind(model)
    if scored_on in ("auto", "quick"):
        scored_on = alike[0].scored_on if alike else _scored_on(plan, model, kind, objective, scored_on == "quick")
    proxy = _proxy(study, kind, scored_on)
    _refuse_ignored_settings(proxy, plan)
    return Choice(model, proxy)


def _same_network(one: ResolvedModel, other: ResolvedModel) -> bool:
    return one.model_dump(exclude={"ignore"}) == other.model_dump(exclude={"ignore"})


def _proxy(study: StudySpec, kind: str, scored_on: str) -> ResolvedProxy:
    return ResolvedProxy(**study.proxy.model_dump() | {"kind": kind, "scored_on": scored_on})


def _proxy_kind(model: ResolvedModel) -> str:
    return next(kind for kind, proxy in PROXIES.items() if model.pretrained or not proxy.reads_features)


def _scored_on(plan: Plan, model: ResolvedModel, kind: str, objective: Objective, quick: bool) -> str:
    if model.frozen and PROXIES[kind].reads_features:
        return "all_folds"  # On features, folds cost little.
    if objective == "target":
        return "all_folds"  # The target images are too few to score a run on a part of them.
    if objective == "blind" and selects(plan):
        return "val_or_fold" if quick else "enough_folds"
    return "val"


def _refuse_incompatible(study: StudySpec, choice: Choice) -> None:
    """Planning could not see these faults, since it did not know the images' size."""
    model = choice.model.model_copy(update={"ignore": study.model.ignore})
    faults = list(MethodCatalog().faults(dataclasses.replace(study, model=model, proxy=choice.proxy)))
    if faults:
        key, reason = faults[0]
        advice = "To train it all: --set 'model={backbone: resnet18.a1_in1k, pretrained: true}'"
        raise InputError(f"{key}: for these images `auto` is {describe_model(choice.model)}, and {reason} {advice}")


def _check_target_images(study: StudySpec, proxy: ResolvedProxy) -> None:
    if not study.data.target_images:
        raise InputError(
            "search.objective: target selects on labelled images from where the model will be used. "
            "Name them with --set data.target_images=FILE. raydebias audit --compare lists which to label."
        )
    if proxy.scored_on != "all_folds":
        raise InputError("search.objective: target scores every target image out of fold. Leave proxy.scored_on out.")


def _refuse_ignored_settings(proxy: ResolvedProxy, plan: Plan) -> None:
    fixed = PROXIES[proxy.kind].fixed_settings
    given = {}
    for key, reader in ignored_settings(proxy.kind).items():
        value = getattr(proxy, key)
        obeyed = key in fixed and fixed[key] == value
        if value != plan.defaults[f"proxy.{key}"] and not obeyed:
            given[f"proxy.{key}"] = reader
    if given:
        reader = next(iter(given.values()))
        raise InputError(
            f"{', '.join(given)}: only the {reader} proxy has this setting, and this model's {proxy.kind} proxy would "
            f"ignore it. Leave it out, or add --set proxy.kind={reader}"
        )
