"""Tells the planner what methods exist, and which settings cannot work together."""

import os
from collections.abc import Iterator

from raydebias.config.document import BENCHMARKS, missing_source
from raydebias.config.plan import StudySpec
from raydebias.config.ranges import Tree, corners
from raydebias.config.sections import Settings, TrainSpec
from raydebias.methods.heads import Heads
from raydebias.methods.registry import find_method
from raydebias.models.backbones import BUILT_IN, backbone_fault
from raydebias.models.choice import AUTO, chosen_model


class MethodCatalog:
    def config(self, method: str) -> type[Settings]:
        return find_method(method).Config

    def train_defaults(self, method: str) -> Tree:
        return find_method(method).train_defaults

    def uses_train_key(self, method: str, key: str) -> bool:
        return key == "precision" or not issubclass(find_method(method), Heads)

    def reads_bias(self, method: str, params: Tree) -> bool:
        return find_method(method).reads_bias(self.config(method)(**params))

    def conflicts(self, study: StudySpec) -> Iterator[tuple[str, str]]:
        data, model = study.data, study.model
        if data.source not in BENCHMARKS and not os.path.lexists(data.source):
            yield "data.source", missing_source(data.source)
        if model.backbone == AUTO:  # Checked once the images' size is known.
            return
        model = chosen_model(model, data.max_image_size, needs_pixels(study))
        if fault := backbone_fault(model.backbone, bool(model.pretrained)):
            yield "model.backbone", fault
        if model.input_size and model.backbone in BUILT_IN:
            yield "model.input_size", f"{model.backbone} takes images as they are; set data.image_size."
        if study.proxy.kind == "ridge" and not model.pretrained:
            yield "proxy.kind", "ridge proxies need a pretrained backbone's features; set model.pretrained."
        if any(train.fine_tunes for train in _trains(study)) and (model.frozen or not model.pretrained):
            yield "model", "train.trained_blocks and train.head_start need a pretrained backbone that is not frozen."
        if study.proxy.kind == "gce" and any(train.head_start != "random" for train in _trains(study)):
            yield "proxy.kind", "train.head_start takes its heads from ridge proxies."
        if not model.frozen:
            return
        if not model.pretrained:
            yield "model.frozen", "only a pretrained backbone can be frozen; set model.pretrained."
        if any(train.augments for train in _trains(study)):
            yield (
                "model.frozen",
                "features are computed once, so train.flip, crop, resized_crop and jitter cannot apply.",
            )
        if any(train.backbone_lr_scale != 1 for train in _trains(study)):
            yield "model.frozen", "a frozen backbone does not train, so train.backbone_lr_scale cannot apply."
        if find_method(study.method).needs_pixels:
            yield "model.frozen", f"{study.method} works on pixels, not on a frozen backbone's features."


def needs_pixels(study: StudySpec) -> bool:
    trains = (train.augments or train.fine_tunes or train.backbone_lr_scale != 1 for train in _trains(study))
    return find_method(study.method).needs_pixels or any(trains)


def _trains(study: StudySpec) -> list[TrainSpec]:
    return [TrainSpec(**corner) for corner in corners(study.tree["train"])]
