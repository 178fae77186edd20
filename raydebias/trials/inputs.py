"""Prepares a plan's data, examines it, and makes of it what jobs take. A search and an audit both start here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import corners
from raydebias.config.sections import GROUP_OBJECTIVES, DataSpec, Objective, ResolvedModel, ResolvedProxy
from raydebias.errors import InputError
from raydebias.examine.encoders import Encoder, picture_inputs, remembered_backbone
from raydebias.examine.examination import Examination
from raydebias.examine.examiner import Examiner
from raydebias.examine.names import Reader, Witness, class_texts
from raydebias.examine.proxies.registry import PROXIES
from raydebias.images.data import Data
from raydebias.images.dataset import Dataset, pixel_inputs
from raydebias.images.decoding.pictures import Crop
from raydebias.images.decoding.store import content_key
from raydebias.images.preparing import prepare
from raydebias.images.readers.buckets import on_disk
from raydebias.images.readers.choose import takes_bias_ratio
from raydebias.images.stored_rows import check_data, stored_data
from raydebias.images.table import Images, refuse
from raydebias.models.choice import centre_crop, describe_model
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.registry import NUISANCES, Ignored, in_order
from raydebias.models.patch_kinds import file_bytes, read_kinds
from raydebias.models.saved import save_backbone
from raydebias.pool import Pool
from raydebias.progress import log
from raydebias.store.cache import digest
from raydebias.store.findings import Cue
from raydebias.store.folder import Folder
from raydebias.store.output import Manifest
from raydebias.trials.known_bias import FEWEST_MARKS, is_marked, known_values, with_spread_bias
from raydebias.trials.resolve import DataFacts, Resolved, resolve, selects, with_ignored
from raydebias.wording.findings import describe_decision
from raydebias.wording.statement import describe_left_out, describe_objective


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
        class_texts(by_recipe[recipe(study)].summary.classes, study.data.descriptions)  # Before the slow part.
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


@dataclass(frozen=True)
class Examined:
    images: Images  # The training and then the validation images.
    dataset: Dataset  # Of those, encoded where the backbone is frozen, and without what the model ignores.
    test: Dataset
    encoder: Encoder | None = None  # Of whole pictures, where the backbone is pretrained.
    examination: Examination | None = None
    examiner: Examiner | None = None  # Unless the examination was known already.
    examination_key: str | None = None  # Its name in a search's folder.
    backbones: Sequence[FrozenBackbone] = ()  # Those that a saved model needs as they are.

    @cached_property
    def cues(self) -> list[Cue]:
        from raydebias.examine.cues import find_cues  # scikit-learn loads later, while Ray is starting.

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
    reader = Reader(tuple(data.summary.shape))
    if whole and _is_examined(study, model) and known is None:
        examiner = _examiner(images, study, model, whole, reader)
        names = examiner.survey.shortcuts if study.name in resolved.undecided else in_order(model.ignores)
        known = examiner.examination(names, model.frozen)
    ignored = known.ignored if known else Ignored()
    encoder = whole and whole.without(ignored, known.zoom if known else 1)

    def dataset(rows: Images, encoder: Encoder | None) -> Dataset:
        if encoder and known and known.names and known.survey.names:
            named = reader.named_inputs(rows, encoder, ignored, known.names, known.survey.names)
            return Dataset.of(rows, data.summary, named, encoder.feature_inputs(rows, ignored))
        if encoder and model.frozen:
            return Dataset.of(rows, data.summary, encoder.feature_inputs(rows, ignored))
        arrays = picture_inputs(rows, encoder) if encoder and ignored.changes_pictures else pixel_inputs(rows, pool)
        features = encoder.feature_inputs(rows) if encoder and PROXIES[proxy.kind].reads_features else arrays
        return Dataset.of(rows, data.summary, arrays, features)

    pooled = dataset(images, encoder)
    if examiner and known:
        known = examiner.with_sites(known, pooled)
    test = dataset(data.test, encoder and encoder.as_saved())
    backbones = [whole.backbone] if whole and (model.frozen or ignored.changes_pictures) else []
    backbones += [reader.backbone] if pooled.origin.names else []
    return Examined(images, pooled, test, whole, known, examiner, backbones=backbones)


def _is_examined(study: StudySpec, model: ResolvedModel) -> bool:
    return model.pretrained and (study.model.ignore != "none" or model.reads_names)


def _examiner(images: Images, study: StudySpec, model: ResolvedModel, encoder: Encoder, reader: Reader) -> Examiner:
    """Refuses a request that the backbone cannot meet."""
    no_subject = encoder.backbone.facts["no_subject"]
    path = study.data.patch_kinds and str(on_disk(study.data.patch_kinds))
    if no_subject and (path or any(NUISANCES[name].changes_pictures for name in model.ignores)):
        raise InputError(f"model.ignore: {model.backbone} cannot find a subject: {no_subject}")
    texts = class_texts(images.classes, study.data.descriptions) if model.reads_names else None
    witness = Witness(reader, images.where(~images.target).of_split("train"), texts) if texts else None
    return Examiner(images, encoder, read_kinds(path, encoder.backbone) if path else None, witness)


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
        key = _key(study, model, data, stored, out) if _is_examined(study, model) else None
        if key and key not in examinations:
            examinations[key] = Examination.load(out, key)
        examined = examine(data, study, resolved, pool, examinations[key])
        if examined.examiner and examined.examination:
            examinations[key] = examined.examiner.with_test(examined.examination, data.test, model.frozen)
            names = list(examined.examination.ignored.nuisances)
            log.info("%s", describe_decision(examined.examination.survey, names, study.name not in resolved.undecided))
        if examined.examination:
            resolved = with_ignored(resolved, study.name, list(examined.examination.ignored.nuisances))
        dataset = examined.dataset
        for backbone in examined.backbones:
            save_backbone(out, backbone)
        if (stored is None or stored.spreads_bias) and _needs_every_bias_value(
            study, dataset, proxy, resolved.objective
        ):
            dataset = with_spread_bias(dataset)
        found[study.name] = Examined(data.pooled, dataset, examined.test, None, examinations[key], None, key)
    torch.cuda.empty_cache()  # The trials need the card next.
    return resolved, found


def steering_digest(study: StudySpec, classes: list[str]) -> str | None:
    """Of the user's files that steer an examination."""
    data = study.data
    contents = file_bytes(str(on_disk(data.patch_kinds))) if data.patch_kinds else b""
    if data.descriptions:
        contents += repr(class_texts(classes, data.descriptions)).encode()
    return content_key(contents).decode() if contents else None


def _key(study: StudySpec, model: ResolvedModel, data: Data, stored: Manifest | None, out: Folder) -> str:
    steering = steering_digest(study, data.summary.classes)
    for entry in stored.studies.values() if stored else ():
        if entry.cell == study.cell and entry.examination:
            if entry.patch_kinds != steering:
                raise InputError(
                    f"data.patch_kinds or data.descriptions is not what the search in {out} began with. "
                    "Undo the change to resume, or use another --out to search afresh."
                )
            return entry.examination
    return digest(data.summary.fingerprint, study.model, model.frozen, model.input_size, steering)


def _needs_every_bias_value(study: StudySpec, dataset: Dataset, proxy: ResolvedProxy, objective: Objective) -> bool:
    """Without folds, a split that is read and complete is enough."""
    train, val = (dataset.bias < 0).tensor_split([dataset.train_size])
    read = [
        unknown for unknown, is_read in ((train, study.reads_bias), (val, objective in GROUP_OBJECTIVES)) if is_read
    ]
    return any(proxy.scored_on != "val" or unknown.any() for unknown in read)
