"""One call trains: the same under pytest, in a Tune trial and in a Ray Train worker."""

import copy
import io
from collections.abc import Generator, Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.plan import RunSpec, portable_name
from raydebias.examine.examination import ORIGINAL, Examination
from raydebias.examine.proxies.base import ProxyInputs
from raydebias.examine.proxies.registry import fit_proxy, load_proxy, save_proxy
from raydebias.images.batches import as_float
from raydebias.images.dataset import Dataset
from raydebias.images.decoding.pictures import Framing
from raydebias.images.seen import save_seen
from raydebias.learners.base import EpochResult, Round, Task, Trained
from raydebias.learners.registry import find_learner
from raydebias.maths.linear import class_shares, share
from raydebias.maths.scorecard import score
from raydebias.models.classifier import Classifier
from raydebias.models.familiarity import MOST_REFERENCES, Familiarity, reference_rows
from raydebias.models.nuisances.registry import Ignored, in_order
from raydebias.models.saved import save_model
from raydebias.parallel import DistContext, PeerLostError
from raydebias.selection.pruning import Rungs
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.store.tables import RELIANCE
from raydebias.training.bank import on_features, without_target_images
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import precision_on, with_precision
from raydebias.trials.job import KEPT_MODELS, Job, JobResult, Printed, Report, Trial, failure

# Where the backbone has trained, each reference costs a pass through it.
MOST_ENCODED = 500
BATCH_VALUES = 2**21
STEADYING_IMAGES = 40


def run_job(job: Job, dist: DistContext) -> Generator[Report, None, None]:
    """A report for each epoch and then a JobResult. To stop a job early, stop asking for reports."""
    printed = Printed()
    reports = _reports(job, dist)
    while True:
        try:
            with printed.capture():
                report = next(reports)
        except PeerLostError:
            raise
        except Exception as error:
            report = failure(error, printed.text)
        yield report
        if isinstance(report, JobResult):
            return


def _reports(job: Job, dist: DistContext) -> Iterator[Report]:
    spec = job.spec
    inputs = ProxyInputs(job.dataset, spec.model, spec.proxy, spec.train, dist)
    if job.kind == "proxy":
        proxy = fit_proxy(inputs, job.cues, _examination(job))
        if dist.leads:
            save_proxy(job.proxy_folder, proxy, inputs)
    else:
        yield from _train(job, inputs)
    yield JobResult()


def _examination(job: Job) -> Examination | None:
    if job.examination is None:
        return None
    examination = Examination.load(job.out, job.examination)
    if examination is None:
        raise FileNotFoundError(f"{job.out}/{layout.EXAMINATIONS} has lost a file")
    return examination


def _train(job: Job, inputs: ProxyInputs) -> Iterator[Round]:
    learner = find_learner(job.spec.method)
    proxy = load_proxy(job.proxy_folder, inputs.spec.kind, inputs.dist.device)
    factory = MethodFactory(job.dataset, inputs.model, inputs.dist, pooled=True)
    validation = Validation(factory, proxy, inputs.spec, final=job.kind == "final", seed=job.spec.seed)
    checkpoints = job.out / layout.CHECKPOINTS / job.name
    tasks = {}
    for number, trial in job.trials.items():
        spec = trial.spec
        tasks[number] = Task(
            learner.Config(**spec.params), spec.train, spec.seed, spec.objective, validation, checkpoints
        )
    rungs = copy.deepcopy(job.rungs) or Rungs(grace=1)
    objectives: dict[int, float] = {}

    def prune(results: Mapping[int, EpochResult]) -> set[int]:
        """All of an epoch's scores join their rung before any is judged."""
        for number, result in results.items():
            objectives[number] = result.objective
            rungs.add(result.number, tasks[number].train.model_dump(), result.objective)
        return {number for number, result in results.items() if job.trials[number].is_behind(rungs, result)}

    models = yield from learner.learn_together(tasks, prune)
    ranked = sorted(models, key=lambda number: (-objectives.get(number, 0), number))
    for rank, number in enumerate(ranked):
        trial = job.trials[number]
        if trial.is_default or rank < KEPT_MODELS:
            trained = models[number]()
            if trial.is_default or trained.objective > job.keep_above:
                _finish(job, trial, inputs, validation, trained)


def _finish(job: Job, trial: Trial, inputs: ProxyInputs, validation: Validation, trained: Trained) -> None:
    """Saves the model, and tests that of a final run."""
    spec = trial.spec
    dist = inputs.dist
    folder = job.model_folder(trial)
    held_out = trained.held_out()  # Every rank takes part in predicting.
    temperature = validation.temperature(held_out)
    examination = _examination(job)
    ignored = examination.ignored if examination else Ignored()
    names = examination.names if examination else None
    familiarity = None
    # A backbone that has trained must run again for it, which only a final run is worth.
    if dist.leads and (spec.model.frozen or trial.is_final):
        familiarity = fit_familiarity(trained.model, job.dataset, spec, ignored)
    if dist.leads:
        card = _card(spec, job.dataset, trained, examination.zoom if examination else 1, dist.device)
        card |= {"temperature": temperature, "expected_shares": _expected_shares(held_out, job.dataset)}
        trained_on = ~validation.rows | validation.refits
        save_seen(folder, job.out, job.dataset.summary.fingerprint, trained_on.cpu().numpy())
        save_model(folder, trained.model, card, job.out, ignored, familiarity, names)
    if job.test is None:
        return
    measured = _reliance(trained, examination) if examination else {}
    if validation.target[validation.rows].any():
        measured |= _at_target(trained, inputs, validation)
    if familiarity:
        measured["test_unfamiliar_share"] = unfamiliar_share(
            familiarity, trained.model, _familiar_inputs(job.test), spec, ignored
        )
    logits = trained.predict(validation.factory.load(job.test.whole).inputs).cpu()
    conflicts = validation.proxy.predict_test(inputs, job.test).cpu() != job.test.labels
    if dist.leads:
        folder.write(layout.TESTED, _per_image(logits, temperature, conflicts, job.test))
        scores = test_scores(logits.argmax(dim=1), conflicts, job.test, job.dataset)
        folder.write_json(layout.RESULT, {"objective": trained.objective, **scores, **measured})


def _card(spec: RunSpec, dataset: Dataset, trained: Trained, zoom: int, device: torch.device) -> dict[str, Any]:
    framing = Framing.from_record(dataset.summary.as_dict())
    resize = f"crop, {framing.crop[1]}" if framing.crop else "squash, bilinear"
    shape = [3, zoom * framing.size, zoom * framing.size]
    return {
        "classes": dataset.summary.classes,
        "training_shares": class_shares(dataset.labels, dataset.classes),
        "offsets": None,
        "backbone": spec.model.backbone,
        "input_size": spec.model.input_size,
        "frozen": dataset.origin.frozen,
        "names": dataset.origin.names,
        "ignores": in_order(spec.model.ignores),
        "zoom": zoom,
        "first_look": dataset.origin.first_look,
        "head_width": trained.head_width,
        "preprocessing": {"colour": "RGB", "shape": shape, "resize": resize, **framing.record, "scale": [0, 1]},
        "method": portable_name(spec.method),
        "params": spec.params,
        "train": with_precision(spec.train, device).model_dump(),
        "seed": spec.seed,
        "epoch": spec.train.epochs,
        "objective": trained.objective,
    }


def _expected_shares(held_out: Tensor, dataset: Dataset) -> list[float]:
    """Of the model's own answers. Where few images were held out, the labels' shares steady them."""
    of_labels = torch.tensor(class_shares(dataset.labels, dataset.classes), dtype=torch.float64)
    counts = held_out.argmax(dim=1).cpu().bincount(minlength=dataset.classes) + STEADYING_IMAGES * of_labels
    return (counts / counts.sum()).tolist()


def _per_image(logits: Tensor, temperature: float, conflicts: Tensor, test: Dataset) -> bytes:
    """What a paired comparison of two models needs, as an .npz file."""
    data = io.BytesIO()
    np.savez_compressed(
        data,
        predictions=logits.argmax(dim=1),
        confidence=(logits.float() / temperature).softmax(dim=1).amax(dim=1),
        labels=test.labels,
        bias=test.bias,
        hard=conflicts,
        units=test.units,
    )
    return data.getvalue()


def _reliance(trained: Trained, examination: Examination) -> dict[str, Any]:
    """By their columns in results.csv."""
    answers = {name: trained.predict(inputs).argmax(dim=1) for name, inputs in sorted(examination.inputs.items())}
    names = in_order(answers.keys() - {ORIGINAL})
    return {f"{RELIANCE}{name}": share(answers[name] != answers[ORIGINAL]) for name in names}


def _at_target(trained: Trained, inputs: ProxyInputs, validation: Validation) -> dict[str, Any]:
    """Each target image is classed by a model that did not train on it."""
    dataset = validation.factory.dataset
    is_target = validation.target[validation.rows]
    labels = validation.scored.labels[is_target].cpu()
    after = score(trained.held_out()[is_target].argmax(dim=1).cpu() == labels, labels)
    units = len(set(dataset.units[(validation.target & validation.rows).cpu().numpy()]))
    found: dict[str, Any] = {"target_groups": after.groups, "target_units": units}
    if dataset.of_features.origin.frozen:
        features = validation.factory if dataset.origin.frozen else on_features(dataset, inputs.model, inputs.dist)
        labels = dataset.labels[dataset.target]
        found["target_before"] = score(without_target_images(features).cpu() == labels, labels).group_mean
    return found


def _familiar_inputs(dataset: Dataset) -> Tensor:
    """SigLIP's features have no say in which images are unfamiliar."""
    return (dataset.of_features if dataset.origin.names else dataset).inputs


def fit_familiarity(model: Classifier, dataset: Dataset, spec: RunSpec, ignored: Ignored) -> Familiarity | None:
    """None for a network that trained from scratch, whose features hold little but what the classes needed."""
    if not spec.model.pretrained:
        return None
    inputs = _familiar_inputs(dataset)
    width = _features(model, inputs[:1], spec, ignored).shape[1]
    most = MOST_REFERENCES if spec.model.frozen else MOST_ENCODED
    rows = reference_rows(dataset.labels, dataset.target, width, most)
    units = torch.from_numpy(dataset.units)
    return Familiarity.fit(_features(model, inputs[rows], spec, ignored), units[rows], dataset.target[rows])


def unfamiliar_share(
    familiarity: Familiarity, model: Classifier, inputs: Tensor, spec: RunSpec, ignored: Ignored
) -> float:
    """Of a sample that is spread over `inputs`."""
    most = MOST_REFERENCES if spec.model.frozen else MOST_ENCODED
    rows = torch.linspace(0, len(inputs) - 1, min(len(inputs), most)).round().long()
    return float(familiarity(_features(model, inputs[rows], spec, ignored)).double().mean())


@torch.no_grad()
def _features(model: Classifier, inputs: Tensor, spec: RunSpec, ignored: Ignored) -> Tensor:
    """As the saved model gives them to its familiarity. The encoder is called directly, so one rank can do this."""
    if spec.model.frozen:
        return model.encoder(ignored.uncentred(inputs.float()))
    weight = next(model.encoder.parameters())
    in_bf16 = precision_on(spec.train.precision, weight.device) == "bf16"
    training = model.encoder.training
    model.encoder.eval()
    features = []
    for part in inputs.split(max(BATCH_VALUES // inputs[0].numel(), 1)):
        with torch.autocast(weight.device.type, torch.bfloat16, in_bf16):
            features.append(model.encoder(as_float(part.to(weight.device), weight.dtype)).float().cpu())
    model.encoder.train(training)
    return torch.cat(features)


def test_scores(predictions: Tensor, conflicts: Tensor, test: Dataset, dataset: Dataset) -> dict[str, Any]:
    correct = predictions == test.labels
    card = score(correct, test.labels, test.bias)
    subsets = {"hard": conflicts, "easy": ~conflicts}
    train = dataset.train
    weights = []
    if card.with_bias and train.bias is not None:
        true_conflicts = dataset.true_conflicts(test.labels, test.bias)
        subsets |= {"conflicting": true_conflicts, "aligned": ~true_conflicts & (test.bias >= 0)}
        # Each group counts as it does in training, which Waterbirds' papers call the average.
        sizes = {
            group[:2]: group.images for group in score(train.labels >= 0, train.labels, train.bias).with_bias.groups
        }
        weights = [sizes.get(group[:2], 0) for group in card.groups]
    return {
        "test_accuracy": card.accuracy,
        "test_worst_group_accuracy": card.worst.accuracy if card.with_bias else None,
        "test_group_mean_accuracy": card.group_mean if card.with_bias else None,
        "test_weighted_accuracy": fmean([group.accuracy for group in card.groups], weights) if any(weights) else None,
        **{f"test_{name}_accuracy": share(correct[mask]) for name, mask in subsets.items()},
        **{f"test_{name}_images": int(mask.sum()) for name, mask in subsets.items()},
        "predicted_classes": len(predictions.unique()),
        "test_groups": card.groups,
    }
