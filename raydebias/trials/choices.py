"""What `auto` stands for in a study's model and proxy. A setting that the outcome would ignore is refused."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import searched_keys
from raydebias.config.sections import GCE_FIELDS, ModelSpec, Objective, ProxySpec
from raydebias.errors import InputError
from raydebias.methods.heads import Heads
from raydebias.methods.registry import find_method
from raydebias.models.choice import describe_model, fitted_model
from raydebias.selection.proxies import chosen_proxy
from raydebias.store.cache import digest
from raydebias.trials.catalog import MethodCatalog, needs_pixels


class Choice(NamedTuple):
    """What `auto` stood for in one cell of a stored search, which outlives this release's `auto`."""

    model: ModelSpec
    proxy_kind: str
    scored_on: str


Recorded = Mapping[str, Choice]  # By the digest of each cell.


def is_heads(study: StudySpec) -> bool:
    return issubclass(find_method(study.method), Heads)


def selects(plan: Plan) -> bool:
    """Whether the objective chooses anything: a study, a trial or heads."""
    return len(plan.studies) > 1 or any(searched_keys(study.tree) or is_heads(study) for study in plan.studies)


def resolve(
    plan: Plan, study: StudySpec, side: int, objective: Objective, recorded: Recorded
) -> tuple[ModelSpec, ProxySpec]:
    """For images of this `side`. Only `scored_on` may stay `auto`, until the proxy's hard images are counted."""
    if stored := recorded.get(digest(study.cell)):
        model = stored.model
        proxy = study.proxy.model_copy(update={"kind": stored.proxy_kind, "scored_on": stored.scored_on})
    else:
        pixels = any(needs_pixels(other) for other in plan.studies if other.cell == study.cell)
        model = fitted_model(study.model, side, pixels)
        proxy = chosen_proxy(_like_stored_cells(study.proxy, model, recorded), model)
        if proxy.scored_on == "auto" and not (objective == "blind" and selects(plan)):
            proxy = proxy.model_copy(update={"scored_on": "val"})
        if proxy.kind == "ridge":
            _refuse_gce_settings(proxy, plan)
    for key, reason in MethodCatalog().conflicts(dataclasses.replace(study, model=model, proxy=proxy)):
        advice = "To train it all: --set 'model={backbone: resnet18.a1_in1k, pretrained: true}'"
        raise InputError(f"{key}: for these images `auto` is {describe_model(model)}, and {reason} {advice}")
    return model, proxy


def _like_stored_cells(spec: ProxySpec, model: ModelSpec, recorded: Recorded) -> ProxySpec:
    """A new cell is judged as the old ones are, or one table would mix two ways."""
    for stored in recorded.values():
        if stored.model == model and spec.kind in ("auto", stored.proxy_kind):
            scored_on = stored.scored_on if spec.scored_on == "auto" else spec.scored_on
            return spec.model_copy(update={"kind": stored.proxy_kind, "scored_on": scored_on})
    return spec


def _refuse_gce_settings(spec: ProxySpec, plan: Plan) -> None:
    given = [key for key in GCE_FIELDS if getattr(spec, key) != plan.defaults[f"proxy.{key}"]]
    if spec.screen_labels is True and "screen_labels" in given:  # Ridge proxies always screen.
        given.remove("screen_labels")
    if given:
        keys = ", ".join(f"proxy.{key}" for key in given)
        raise InputError(
            f"{keys}: only the GCE proxy has this setting, and the ridge proxies of a pretrained backbone would "
            "ignore it. Leave it out, or add --set proxy.kind=gce"
        )
