"""Each study's data as its jobs take it: encoded where the backbone is frozen, and without what the model ignores."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from raydebias.config.plan import StudySpec
from raydebias.config.ranges import corners
from raydebias.config.resolved import ResolvedModel, ResolvedProxy
from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.data.dataset import POOLED, Dataset
from raydebias.data.patch_kinds_file import file_bytes, read_kinds
from raydebias.data.picture_store import content_key
from raydebias.errors import InputError
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.registry import NUISANCES, Ignored, in_order
from raydebias.models.saved import save_backbone
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.selection.examination import Examination
from raydebias.selection.examiner import Examiner
from raydebias.selection.proxies.registry import PROXIES
from raydebias.store.cache import digest
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest
from raydebias.training.features import as_seen, encoded
from raydebias.training.lens import Lens
from raydebias.trials.known_bias import with_spread_bias
from raydebias.trials.preparation import Prepared
from raydebias.trials.resolve import Choice, Resolved, with_ignored
from raydebias.wording.reliance import describe_decision


@dataclass(frozen=True)
class Inputs:
    pixels: Dataset
    trained: Dataset  # What the part of the model that trains takes: pixels, or a frozen backbone's features.
    features: Dataset  # The backbone's features, for a proxy that reads them. For any other, `trained` again.
    examination: Examination | None = None
    examination_key: str | None = None  # Its name in the output folder.


def model_inputs(
    prepared: Prepared, stored: Manifest | None, out: Folder, pool: Pool
) -> tuple[Resolved, dict[str, Inputs]]:
    """Also settles what each model ignores. A backbone that a model needs frozen is stored in `out`."""
    resolved = prepared.resolved
    maker = _Maker(stored, out, pool, functools.lru_cache(1)(FrozenBackbone), {})
    inputs = {}
    for study in resolved.plan.studies:
        choice = resolved.choices[study.name]
        made = maker.make(study, choice, prepared.datasets[study.name], study.name in resolved.undecided)
        if made.examination:
            resolved = with_ignored(resolved, study.name, list(made.examination.ignored.nuisances))
        spreads = stored is None or stored.spreads_bias
        if spreads and _needs_every_bias_value(study, made.trained, choice.proxy, resolved.objective):
            spread = with_spread_bias(made.trained)
            made = replace(made, trained=spread, features=spread if made.features is made.trained else made.features)
        inputs[study.name] = made
    torch.cuda.empty_cache()  # The trials need the card next.
    return resolved, inputs


def patch_kinds_digest(study: StudySpec) -> str | None:
    path = study.data.patch_kinds
    return content_key(file_bytes(path)).decode() if path else None


@dataclass
class _Maker:
    stored: Manifest | None
    out: Folder
    pool: Pool
    load_backbone: Callable[[str, tuple[int, ...], int | None], FrozenBackbone]
    examinations: dict[str, Examination]

    def make(self, study: StudySpec, choice: Choice, pixels: Dataset, undecided: bool) -> Inputs:
        model, proxy = choice
        if not model.pretrained:
            return Inputs(pixels, self._gathered(pixels), pixels)
        backbone = self.load_backbone(model.backbone, tuple(pixels.info["shape"]), model.input_size)
        lens = Lens(backbone, pixels.framing, next(corners(study.tree["train"]))["precision"], self.pool)
        key = None
        examination = None
        ignored = Ignored()
        if study.model.ignore != "none":
            key = self._key(study, pixels)
            examination = self._examination(key, study, model, pixels, lens, undecided)
            ignored = examination.ignored
            lens = replace(lens, ignored=ignored.in_pictures(), zoom=examination.zoom)
        if model.frozen or ignored.changes_pictures:
            save_backbone(self.out, backbone)
        if model.frozen:
            features = encoded(pixels, lens, ignored)
            return Inputs(pixels, features, features, examination, key)
        if ignored.changes_pictures:
            trained = as_seen(pixels, replace(lens, extras=("pictures",)))
        else:
            trained = self._gathered(pixels)
        features = encoded(pixels, lens) if PROXIES[proxy.kind].reads_features else trained
        return Inputs(pixels, trained, features, examination, key)

    def _gathered(self, pixels: Dataset) -> Dataset:
        pixels.gather(POOLED, self.pool)
        pixels.gather("test", self.pool)
        return pixels

    def _key(self, study: StudySpec, pixels: Dataset) -> str:
        kinds = patch_kinds_digest(study)
        entries = self.stored.studies.values() if self.stored else ()
        for entry in entries:
            if entry.cell == study.cell and entry.examination:
                if entry.patch_kinds != kinds:
                    raise InputError(
                        f"data.patch_kinds is not what the search in {self.out} began with. "
                        "Undo the change to resume, or use another --out to search afresh."
                    )
                return entry.examination
        return digest(pixels.fingerprint, study.model, kinds)

    def _examination(
        self, key: str, study: StudySpec, model: ResolvedModel, pixels: Dataset, lens: Lens, undecided: bool
    ) -> Examination:
        if key in self.examinations:
            return self.examinations[key]
        examination = Examination.load(self.out, key)
        if examination is None:
            examiner = examiner_for(study, model, pixels, lens)
            names = examiner.survey.shortcuts if undecided else in_order(model.ignores)
            examination = examiner.examination(names, model.frozen)
            log.info("%s", describe_decision(examination.survey, names, by_request=not undecided))
        self.examinations[key] = examination
        return examination


def examiner_for(study: StudySpec, model: ResolvedModel, pixels: Dataset, lens: Lens) -> Examiner:
    """Refuses a request that the backbone cannot meet."""
    no_subject = lens.backbone.facts["no_subject"]
    path = study.data.patch_kinds
    if no_subject and (path or any(NUISANCES[name].changes_pictures for name in model.ignores)):
        raise InputError(f"model.ignore: {model.backbone} cannot find a subject: {no_subject}")
    return Examiner(pixels, lens, read_kinds(path, lens.backbone) if path else None)


def _needs_every_bias_value(study: StudySpec, dataset: Dataset, proxy: ResolvedProxy, objective: Objective) -> bool:
    """Without folds, a split that is read and complete is enough."""
    read = []
    if study.reads_bias:
        read.append("train")
    if objective in GROUP_OBJECTIVES:
        read.append("val")
    if read and proxy.scored_on != "val":
        return True
    return any((dataset.bias_or_unknown(split) < 0).any() for split in read)
