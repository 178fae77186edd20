"""Tells the planner what methods exist, and which settings cannot work together."""

from collections.abc import Iterator

from raydebias.data.dataset import Dataset
from raydebias.errors import InputError, suggest
from raydebias.methods.registry import find_method
from raydebias.models.backbones import backbone_fault
from raydebias.spec.document import BENCHMARKS
from raydebias.spec.plan import StudySpec
from raydebias.spec.ranges import Tree, corners
from raydebias.spec.sections import GROUP_OBJECTIVES, Objective, Settings


class MethodCatalog:
    def config(self, method: str) -> type[Settings]:
        return find_method(method).Config

    def train_defaults(self, method: str) -> Tree:
        return find_method(method).train_defaults

    def reads_bias(self, method: str, params: Tree) -> bool:
        return find_method(method).reads_bias(self.config(method)(**params))

    def conflicts(self, study: StudySpec) -> Iterator[tuple[str, str]]:
        data, model = study.data, study.model
        if data.source not in BENCHMARKS:
            yield "data.source", f"not a benchmark. {suggest(data.source.rpartition('/')[2], BENCHMARKS)}"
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


def check_bias_labels(study: StudySpec, dataset: Dataset, objective: Objective) -> None:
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
