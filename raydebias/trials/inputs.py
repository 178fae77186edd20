"""Examines a study's images, and makes of them what its jobs take. A search and an audit both start here."""

from dataclasses import dataclass
from functools import cached_property

import torch

from raydebias.config.plan import StudySpec
from raydebias.config.ranges import corners
from raydebias.config.resolved import ResolvedModel, ResolvedProxy
from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.data.dataset import Dataset, pixel_inputs
from raydebias.data.listing import Images
from raydebias.data.patch_kinds_file import file_bytes, read_kinds
from raydebias.data.picture_store import content_key
from raydebias.data.prepared import Data
from raydebias.errors import InputError
from raydebias.models.nuisances.registry import NUISANCES, Ignored, in_order
from raydebias.models.saved import save_backbone
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.selection.examination import Examination
from raydebias.selection.examiner import Examiner
from raydebias.selection.proxies.registry import PROXIES
from raydebias.store.cache import digest
from raydebias.store.findings import Cue
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest
from raydebias.training.encoders import Encoder, picture_inputs, remembered_backbone
from raydebias.trials.known_bias import with_spread_bias
from raydebias.trials.preparation import Prepared
from raydebias.trials.resolve import Resolved, with_ignored
from raydebias.wording.reliance import describe_decision


@dataclass(frozen=True)
class Examined:
    images: Images  # The training and then the validation images.
    dataset: Dataset  # Of those, encoded where the backbone is frozen, and without what the model ignores.
    test: Dataset
    encoder: Encoder | None = None  # Of whole pictures, where the backbone is pretrained.
    examination: Examination | None = None
    examiner: Examiner | None = None  # Unless the examination was known already.
    examination_key: str | None = None  # Its name in a search's folder.

    @cached_property
    def cues(self) -> list[Cue]:
        from raydebias.selection.cues import find_cues  # scikit-learn loads later, while Ray is starting.

        return find_cues(self.images)


def examine(data: Data, study: StudySpec, resolved: Resolved, pool: Pool, known: Examination | None = None) -> Examined:
    """Only the training and validation images decide anything. The proxy then trains on the `dataset`, as a job."""
    images = data.pooled
    model, proxy = resolved.choices[study.name]
    whole = None
    examiner = None
    if model.pretrained:
        backbone = remembered_backbone(tuple(data.summary.shape), model)
        whole = Encoder(backbone, images.framing, next(corners(study.tree["train"]))["precision"], pool)
    if whole and study.model.ignore != "none" and known is None:
        examiner = _examiner(images, study, model, whole)
        names = examiner.survey.shortcuts if study.name in resolved.undecided else in_order(model.ignores)
        known = examiner.examination(names, model.frozen)
    ignored = known.ignored if known else Ignored()
    encoder = whole and whole.without(ignored, known.zoom if known else 1)

    def dataset(rows: Images, encoder: Encoder | None) -> Dataset:
        if encoder and model.frozen:
            return Dataset.of(rows, data.summary, encoder.feature_inputs(rows, ignored))
        arrays = picture_inputs(rows, encoder) if encoder and ignored.changes_pictures else pixel_inputs(rows, pool)
        features = encoder.feature_inputs(rows) if encoder and PROXIES[proxy.kind].reads_features else arrays
        return Dataset.of(rows, data.summary, arrays, features)

    pooled = dataset(images, encoder)
    return Examined(images, pooled, dataset(data.test, encoder and encoder.as_saved()), whole, known, examiner)


def _examiner(images: Images, study: StudySpec, model: ResolvedModel, encoder: Encoder) -> Examiner:
    """Refuses a request that the backbone cannot meet."""
    no_subject = encoder.backbone.facts["no_subject"]
    path = study.data.patch_kinds
    if no_subject and (path or any(NUISANCES[name].changes_pictures for name in model.ignores)):
        raise InputError(f"model.ignore: {model.backbone} cannot find a subject: {no_subject}")
    return Examiner(images, encoder, read_kinds(path, encoder.backbone) if path else None)


def examine_studies(
    prepared: Prepared, stored: Manifest | None, out: Folder, pool: Pool
) -> tuple[Resolved, dict[str, Examined]]:
    """Also settles what each model ignores. A backbone that a model needs frozen is stored in `out`."""
    resolved = prepared.resolved
    examinations: dict[str | None, Examination | None] = {None: None}
    found = {}
    for study in resolved.plan.studies:
        data = prepared.data[study.name]
        model, proxy = resolved.choices[study.name]
        key = _key(study, data, stored, out) if model.pretrained and study.model.ignore != "none" else None
        if key and key not in examinations:
            examinations[key] = Examination.load(out, key)
        examined = examine(data, study, resolved, pool, examinations[key])
        if examined.examiner and examined.examination:
            examinations[key] = examined.examiner.with_test(examined.examination, data.test, model.frozen)
            names = list(examined.examination.ignored.nuisances)
            log.info("%s", describe_decision(examined.examiner.survey, names, study.name not in resolved.undecided))
        if examined.examination:
            resolved = with_ignored(resolved, study.name, list(examined.examination.ignored.nuisances))
        dataset = examined.dataset
        if examined.encoder and (dataset.origin.frozen or dataset.origin.first_look):
            save_backbone(out, examined.encoder.backbone)
        if (stored is None or stored.spreads_bias) and _needs_every_bias_value(
            study, dataset, proxy, resolved.objective
        ):
            dataset = with_spread_bias(dataset)
        found[study.name] = Examined(data.pooled, dataset, examined.test, None, examinations[key], None, key)
    torch.cuda.empty_cache()  # The trials need the card next.
    return resolved, found


def patch_kinds_digest(study: StudySpec) -> str | None:
    path = study.data.patch_kinds
    return content_key(file_bytes(path)).decode() if path else None


def _key(study: StudySpec, data: Data, stored: Manifest | None, out: Folder) -> str:
    kinds = patch_kinds_digest(study)
    for entry in stored.studies.values() if stored else ():
        if entry.cell == study.cell and entry.examination:
            if entry.patch_kinds != kinds:
                raise InputError(
                    f"data.patch_kinds is not what the search in {out} began with. "
                    "Undo the change to resume, or use another --out to search afresh."
                )
            return entry.examination
    return digest(data.summary.fingerprint, study.model, kinds)


def _needs_every_bias_value(study: StudySpec, dataset: Dataset, proxy: ResolvedProxy, objective: Objective) -> bool:
    """Without folds, a split that is read and complete is enough."""
    train, val = (dataset.bias < 0).tensor_split([dataset.train_size])
    read = [
        unknown for unknown, is_read in ((train, study.reads_bias), (val, objective in GROUP_OBJECTIVES)) if is_read
    ]
    return any(proxy.scored_on != "val" or unknown.any() for unknown in read)
