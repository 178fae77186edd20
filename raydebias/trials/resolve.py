"""What `auto` stands for in the objective and in each study's model and proxy, and which settings cannot work together.

A setting that the outcome would ignore is refused. Only `train.precision` waits, for the device that trains.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raydebias.config.document import BENCHMARKS, is_address, missing_source
from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import Tree, corners, searched_keys
from raydebias.config.sections import (
    GROUP_OBJECTIVES,
    ModelSpec,
    Objective,
    ResolvedModel,
    ResolvedProxy,
    Settings,
    TrainSpec,
)
from raydebias.errors import InputError, suggest
from raydebias.examine.proxies.registry import PROXIES, ignored_settings
from raydebias.learners.registry import find_learner
from raydebias.models.backbones import BUILT_IN, backbone_fault
from raydebias.models.choice import AUTO, USUAL_HEAD_WIDTH, chosen_model, describe_model, fitted_model
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.store.output import Manifest, StudyEntry

Fault = tuple[str, str]  # A dotted key, and what is wrong with it.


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


class MethodCatalog:
    def config(self, method: str) -> type[Settings]:
        return find_learner(method).Config

    def train_defaults(self, method: str) -> Tree:
        return find_learner(method).train_defaults

    def uses_train_key(self, method: str, key: str) -> bool:
        return key in find_learner(method).train_keys

    def reads_bias(self, method: str, params: Tree) -> bool:
        learner = find_learner(method)
        return learner.reads_bias(learner.Config(**params))

    def faults(self, study: StudySpec) -> Iterator[Fault]:
        data = study.data
        if data.source not in BENCHMARKS and not is_address(data.source) and not os.path.lexists(data.source):
            yield "data.source", missing_source(data.source)
        kinds = [AUTO, *PROXIES]
        if study.proxy.kind not in kinds:
            yield "proxy.kind", f"unknown kind '{study.proxy.kind}'. {suggest(study.proxy.kind, kinds)}"
            return
        yield from _ignore_faults(study)
        if study.model.head_width == 0 and find_learner(study.method).needs_hidden_layer:
            yield "model.head_width", f"{study.method} acts on the head's hidden layer, which a linear head lacks."
        if study.model.backbone == AUTO:  # Checked once the images' size is known.
            return
        model = chosen_model(study.model, data.max_image_size, needs_pixels(study))
        yield from _model_faults(study, model)
        if study.proxy.kind != AUTO:
            yield from _proxy_faults(study, model)
        if model.frozen:
            yield from _frozen_faults(study, model)


def _ignore_faults(study: StudySpec) -> Iterator[Fault]:
    model = study.model
    for name in model.ignores:
        if name in (AUTO, "none"):
            yield "model.ignore", f"{name} stands alone."
        elif name not in NUISANCES:
            yield "model.ignore", f"cannot ignore '{name}'. {suggest(name, [*NUISANCES, AUTO, 'none'])}"
    if study.data.descriptions and model.names == "none":
        yield "data.descriptions", "they stand in for the classes' names, so they need --set model.names=auto."
    if study.data.patch_kinds and model.ignore != AUTO and not _changing_pictures(model):
        yield "data.patch_kinds", "it says what the subject is, so it needs --ignore surroundings."


def _changing_pictures(model: ModelSpec) -> list[str]:
    return [name for name in model.ignores if name in NUISANCES and NUISANCES[name].changes_pictures]


def _model_faults(study: StudySpec, model: ModelSpec) -> Iterator[Fault]:
    fault = backbone_fault(model.backbone, bool(model.pretrained))
    if fault:
        yield "model.backbone", fault
    if not model.pretrained and (_changing_pictures(model) or study.data.patch_kinds):
        yield "model.ignore", "only a pretrained backbone can find the subject; set model.pretrained."
    if study.data.descriptions and not model.frozen:
        yield "data.descriptions", "the classes' names guide only a head on a frozen backbone."
    if model.input_size and model.backbone in BUILT_IN:
        yield "model.input_size", f"{model.backbone} takes images as they are; set data.image_size."
    if any(train.fine_tunes for train in _trains(study)) and (model.frozen or not model.pretrained):
        yield "model", "train.trained_blocks and train.head_start need a pretrained backbone that is not frozen."


def _proxy_faults(study: StudySpec, model: ModelSpec) -> Iterator[Fault]:
    kind = study.proxy.kind
    reads_features = PROXIES[kind].reads_features
    if reads_features and not model.pretrained:
        yield "proxy.kind", f"the {kind} proxy needs a pretrained backbone's features; set model.pretrained."
    if not reads_features and any(train.head_start != "random" for train in _trains(study)):
        yield "proxy.kind", f"train.head_start needs the backbone's features, which the {kind} proxy does not read."


def _frozen_faults(study: StudySpec, model: ModelSpec) -> Iterator[Fault]:
    trains = _trains(study)
    if not model.pretrained:
        yield "model.frozen", "only a pretrained backbone can be frozen; set model.pretrained."
    if any(train.augments for train in trains):
        yield "model.frozen", "features are computed once, so train.flip, crop, resized_crop and jitter cannot apply."
    if any(train.backbone_lr_scale != 1 for train in trains):
        yield "model.frozen", "a frozen backbone does not train, so train.backbone_lr_scale cannot apply."
    if find_learner(study.method).needs_pixels:
        yield "model.frozen", f"{study.method} works on pixels, not on a frozen backbone's features."


def needs_pixels(study: StudySpec) -> bool:
    if find_learner(study.method).needs_pixels:
        return True
    return any(train.augments or train.fine_tunes or train.backbone_lr_scale != 1 for train in _trains(study))


def _trains(study: StudySpec) -> list[TrainSpec]:
    return [TrainSpec(**corner) for corner in corners(study.tree["train"])]
