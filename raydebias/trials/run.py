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
from raydebias.data.batches import as_float
from raydebias.data.dataset import Dataset, Split
from raydebias.data.pictures import Framing
from raydebias.data.seen import save_seen
from raydebias.learners.base import EpochResult, Round, Task, Trained
from raydebias.learners.registry import find_learner
from raydebias.maths.metrics import group_counts, share
from raydebias.models.classifier import Classifier
from raydebias.models.familiarity import MOST_REFERENCES, Familiarity, reference_rows
from raydebias.models.nuisances.registry import Ignored, in_order
from raydebias.models.saved import save_model
from raydebias.parallel import DistContext, PeerLostError
from raydebias.selection.examination import ORIGINAL, Examination
from raydebias.selection.proxies.base import ProxyInputs
from raydebias.selection.proxies.registry import fit_proxy, load_proxy, save_proxy
from raydebias.selection.pruning import can_be_pruned
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.rows import RELIANCE
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import precision_on, with_precision
from raydebias.trials.job import ALWAYS, KEPT_MODELS, Job, JobResult, Printed, Report, failure

# Where the backbone has trained, each reference costs a pass through it.
MOST_ENCODED = 500
BATCH_VALUES = 2**21
Group = tuple[int, int, int, int]  # Class, bias value, images, correct.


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
    elif job.kind == "batch":
        yield from _train_batch(job, inputs)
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


def _validation(job: Job, inputs: ProxyInputs) -> Validation:
    spec = job.spec
    proxy = load_proxy(job.proxy_folder, spec.proxy.kind, inputs.dist.device)
    factory = MethodFactory(inputs.dataset, spec.model, inputs.dist, pooled=True)
    return Validation(factory, proxy, spec.proxy, final=job.kind == "final", seed=spec.seed)


def _task(job: Job, validation: Validation) -> Task:
    spec = job.spec
    config = find_learner(spec.method).Config(**spec.params)
    return Task(config, spec.train, spec.seed, spec.objective, validation, job.checkpoint_folder)


def _train(job: Job, inputs: ProxyInputs) -> Iterator[EpochResult]:
    validation = _validation(job, inputs)
    trained = yield from find_learner(job.spec.method).learn(_task(job, validation))
    if job.keep_above is None or trained.objective > job.keep_above:
        _finish(job, inputs, validation, trained)


def _train_batch(job: Job, inputs: ProxyInputs) -> Iterator[Round]:
    validation = _validation(job, inputs)
    tasks = {number: _task(trial, validation) for number, trial in job.trials.items()}
    rungs = copy.deepcopy(job.rungs)
    assert rungs is not None
    objectives = {}

    def prune(results: Mapping[int, EpochResult]) -> set[int]:
        """All of an epoch's scores join their rung before any is judged."""
        judged = {}
        for number, result in results.items():
            objectives[number] = result.objective
            train = tasks[number].train
            if can_be_pruned(train.model_dump()):
                judged[number] = (result.number, train.epochs, result.objective)
                rungs.add(*judged[number])
        behind = {number for number, score in judged.items() if rungs.should_stop(*score)}
        return {number for number in behind if job.trials[number].keep_above != ALWAYS}

    finished = yield from find_learner(job.spec.method).learn_together(tasks, job.checkpoint_folder, prune)
    best = sorted(finished, key=lambda number: (-objectives[number], number))[:KEPT_MODELS]
    for number, trained in finished.items():
        trial = job.trials[number]
        leads = number in best and (trial.keep_above is None or objectives[number] > trial.keep_above)
        if leads or trial.keep_above == ALWAYS:
            _finish(trial, inputs, validation, trained())


def _finish(job: Job, inputs: ProxyInputs, validation: Validation, trained: Trained) -> None:
    """Saves the model, and tests that of a final run."""
    spec = job.spec
    dist = inputs.dist
    temperature = validation.temperature(trained.held_out())  # Every rank takes part in predicting.
    examination = _examination(job)
    ignored = examination.ignored if examination else Ignored()
    familiarity = None
    # A backbone that has trained must run again for it, which only a final run is worth.
    if dist.leads and (spec.model.frozen or job.kind == "final"):
        familiarity = fit_familiarity(trained.model, inputs.dataset, spec, ignored)
    if dist.leads:
        _save(job, validation, trained, temperature, examination, familiarity)
    if job.test:
        measured = _reliance(trained, examination) if examination else {}
        if familiarity:
            test = job.test.inputs
            measured["test_unfamiliar_share"] = unfamiliar_share(familiarity, trained.model, test, spec, ignored)
        _test(job.model_folder, job.test, inputs, validation, trained, temperature, measured)


def _save(
    job: Job,
    validation: Validation,
    trained: Trained,
    temperature: float,
    examination: Examination | None,
    familiarity: Familiarity | None,
) -> None:
    spec = job.spec
    ignored = examination.ignored if examination else Ignored()
    zoom = examination.zoom if examination else 1
    factory = validation.factory
    dataset = factory.dataset
    framing = Framing.from_record(dataset.summary.as_dict())
    resize = f"crop, {framing.crop[1]}" if framing.crop else "squash, bilinear"
    shape = [3, zoom * framing.size, zoom * framing.size]
    preprocessing = {"colour": "RGB", "shape": shape, "resize": resize, **framing.record, "scale": [0, 1]}
    card = {
        "classes": dataset.summary.classes,
        "backbone": spec.model.backbone,
        "input_size": spec.model.input_size,
        "frozen": dataset.origin.frozen,
        "ignores": in_order(spec.model.ignores),
        "zoom": zoom,
        "first_look": dataset.origin.first_look,
        "head_width": trained.head_width,
        "preprocessing": preprocessing,
        "temperature": temperature,
        "method": portable_name(spec.method),
        "params": spec.params,
        "train": with_precision(spec.train, factory.dist.device).model_dump(),
        "seed": spec.seed,
        "epoch": spec.train.epochs,
        "objective": trained.objective,
    }
    trained_on = ~validation.rows | validation.refits
    save_seen(job.model_folder, job.out, dataset.summary.fingerprint, trained_on.cpu().numpy())
    save_model(job.model_folder, trained.model, card, job.out, ignored, familiarity)


def _reliance(trained: Trained, examination: Examination) -> dict[str, Any]:
    """By their columns in results.csv."""
    answers = {name: trained.predict(inputs).argmax(dim=1) for name, inputs in sorted(examination.inputs.items())}
    names = in_order(answers.keys() - {ORIGINAL})
    return {f"{RELIANCE}{name}": share(answers[name] != answers[ORIGINAL]) for name in names}


def _test(
    folder: Folder,
    images: Dataset,
    inputs: ProxyInputs,
    validation: Validation,
    trained: Trained,
    temperature: float,
    measured: dict[str, Any],
) -> None:
    dataset = inputs.dataset
    test = validation.factory.load(images.whole)
    logits = trained.predict(test.inputs)
    predictions = logits.argmax(dim=1)
    confidence = (logits.float() / temperature).softmax(dim=1).amax(dim=1)
    conflicts = validation.proxy.predict_test(inputs, images).to(predictions.device) != test.labels
    if inputs.dist.leads:
        folder.write(layout.TESTED, per_image(predictions, confidence, conflicts, images))
        scores = test_scores(predictions, test, conflicts, dataset)
        folder.write_json(layout.RESULT, {"objective": trained.objective, **scores, **measured})


def fit_familiarity(model: Classifier, dataset: Dataset, spec: RunSpec, ignored: Ignored) -> Familiarity | None:
    """None for a network that trained from scratch, whose features hold little but what the classes needed."""
    if not spec.model.pretrained:
        return None
    inputs = dataset.inputs
    width = _features(model, inputs[:1], spec, ignored).shape[1]
    most = MOST_REFERENCES if spec.model.frozen else MOST_ENCODED
    rows = reference_rows(dataset.labels, dataset.target, width, most)
    units = torch.from_numpy(dataset.units)
    return Familiarity.fit(_features(model, inputs[rows], spec, ignored), units[rows])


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


def per_image(predictions: Tensor, confidence: Tensor, conflicts: Tensor, test: Dataset) -> bytes:
    """What a paired comparison of two models needs, as an .npz file."""
    columns = {
        "predictions": predictions,
        "confidence": confidence,
        "labels": test.labels,
        "bias": test.bias,
        "hard": conflicts,
    }
    arrays: dict[str, Any] = {name: column.cpu().numpy() for name, column in columns.items()}
    data = io.BytesIO()
    np.savez_compressed(data, units=test.units, **arrays)
    return data.getvalue()


def test_scores(predictions: Tensor, test: Split, conflicts: Tensor, dataset: Dataset) -> dict[str, Any]:
    correct = predictions == test.labels
    subsets = {"hard": conflicts, "easy": ~conflicts}
    if test.bias is not None and dataset.train.bias is not None:
        true_conflicts = dataset.true_conflicts(test.labels, test.bias)
        subsets["conflicting"] = true_conflicts
        subsets["aligned"] = ~true_conflicts & (test.bias >= 0)
    counted = _groups(correct, test)
    groups = [] if test.bias is None else counted
    accuracies = [right / size for _, _, size, right in groups]
    return {
        "test_accuracy": share(correct),
        "test_worst_group_accuracy": min(accuracies, default=None),
        "test_group_mean_accuracy": fmean(accuracies) if accuracies else None,
        "test_weighted_accuracy": _weighted_as_in_training(groups, dataset),
        **{f"test_{name}_accuracy": share(correct[mask]) for name, mask in subsets.items()},
        **{f"test_{name}_images": int(mask.sum()) for name, mask in subsets.items()},
        "predicted_classes": len(predictions.unique()),
        "test_groups": counted,
    }


def _groups(correct: Tensor, test: Split) -> list[Group]:
    bias = torch.full_like(test.labels, -1) if test.bias is None else test.bias
    # Shifted by one, so that a class's images with no bias value are a group too.
    shifted = group_counts(correct, test.labels, bias + 1)
    return [(label, value - 1, size, right) for label, value, size, right in shifted]


def _weighted_as_in_training(groups: list[Group], dataset: Dataset) -> float | None:
    """What Waterbirds' papers call the average."""
    labels = dataset.train.labels
    values = dataset.train.bias
    if values is None:
        return None
    sizes = {(label, bias): size for label, bias, size, _ in group_counts(labels >= 0, labels, values)}
    weights = [sizes.get((label, bias), 0) for label, bias, _, _ in groups]
    if not any(weights):
        return None
    return fmean([right / size for _, _, size, right in groups], weights)
