"""Tells the planner what methods exist, and which settings cannot work together."""

import os
from collections.abc import Iterator

from raydebias.methods.registry import find_method
from raydebias.models.backbones import backbone_fault
from raydebias.models.choice import AUTO
from raydebias.spec.document import BENCHMARKS, missing_source
from raydebias.spec.plan import StudySpec
from raydebias.spec.ranges import Tree, corners
from raydebias.spec.sections import Settings


class MethodCatalog:
    def config(self, method: str) -> type[Settings]:
        return find_method(method).Config

    def train_defaults(self, method: str) -> Tree:
        return find_method(method).train_defaults

    def reads_bias(self, method: str, params: Tree) -> bool:
        return find_method(method).reads_bias(self.config(method)(**params))

    def conflicts(self, study: StudySpec) -> Iterator[tuple[str, str]]:
        data, model = study.data, study.model
        if data.source not in BENCHMARKS and not os.path.lexists(data.source):
            yield "data.source", missing_source(data.source)
        if model.backbone == AUTO:  # Checked once the images' size is known.
            return
        if fault := backbone_fault(model.backbone, model.pretrained):
            yield "model.backbone", fault
        if not model.frozen:
            return
        if not model.pretrained:
            yield "model.frozen", "only a pretrained backbone can be frozen; set model.pretrained."
        if any(train["flip"] or train["crop"] for train in corners(study.tree["train"])):
            yield "model.frozen", "features are computed once, so train.flip and train.crop cannot apply."
        if find_method(study.method).needs_pixels:
            yield "model.frozen", f"{study.method} works on pixels, not on a frozen backbone's features."
