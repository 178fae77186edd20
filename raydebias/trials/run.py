"""One call trains: the same under pytest, in a Tune trial and in a Ray Train worker."""

import dataclasses
import functools
import io
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from raydebias.config.plan import portable_name
from raydebias.config.sections import ProxySpec, Settings
from raydebias.data import sources
from raydebias.data.dataset import Dataset
from raydebias.data.seen import save_seen
from raydebias.methods.base import Method
from raydebias.methods.heads import Heads
from raydebias.methods.registry import find_method
from raydebias.models.classifier import Classifier
from raydebias.models.fine_tuning import start_as_linear
from raydebias.models.saved import save_model
from raydebias.parallel import DistContext, PeerLostError
from raydebias.selection.proxies import fit_proxy, load_proxy, on_features, sized
from raydebias.selection.ridge import RidgeProxies
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.training import checkpoint
from raydebias.training.diagnostics import diagnose
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import describe_device, full_precision, with_precision
from raydebias.training.loop import train_epoch
from raydebias.trials.failure import Printed, failure
from raydebias.trials.heads import pick_heads, starting_heads
from raydebias.trials.job import EpochResult, Job, JobResult, Report
from raydebias.trials.scores import per_image, test_scores


def run_job(job: Job, dist: DistContext) -> Generator[Report, None, None]:
    """A report for each epoch and then a JobResult. To stop a job early, stop asking for reports."""
    printed, reports = Printed(), _reports(job, dist)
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
    dataset, spec = sources.cached(job.dataset), job.spec
    proxy, model = sized(spec.proxy, spec.model, dataset, spec.train.batch_size), spec.model
    if job.kind == "proxy":
        _fit_proxy(job, dataset, proxy, dist)
    else:
        if spec.train.head_start != "random":  # A linear head takes two hidden units for each class.
            model = model.model_copy(update={"head_width": max(model.head_width, 2 * len(dataset.classes))})
        factory = MethodFactory(dataset, model, dist, pooled=True)
        yield from _train(
            job, Validation(factory, load_proxy(job.proxy_folder, proxy, dist), proxy, job.kind, spec.seed)
        )
    yield JobResult()


def _fit_proxy(job: Job, dataset: Dataset, settings: ProxySpec, dist: DistContext) -> None:
    spec = job.spec
    proxy = fit_proxy(dataset, sources.cached(job.features), spec.model, settings, spec.train.precision, dist)
    if dist.leads:
        proxy.save(job.proxy_folder)
        precision = with_precision(spec.train, dist.device).precision
        hardware = {"device": describe_device(dist.device), "precision": precision}
        job.proxy_folder.write_json(layout.PROXY_SUMMARY, proxy.summary(dataset).as_dict() | hardware)


@dataclasses.dataclass(frozen=True)
class _Trained:
    model: Classifier
    predict: Callable[[Tensor], Tensor]  # From stored inputs to logits.
    objective: float
    held_out: Callable[[], Tensor]


def _train(job: Job, validation: Validation) -> Iterator[EpochResult]:
    method = find_method(job.spec.method)
    config = method.Config(**job.spec.params)
    if issubclass(method, Heads):
        trained = yield from _train_heads(job, validation, config)
    else:
        trained = yield from _train_epochs(job, validation, method, config)
    if job.keep_above is not None and trained.objective <= job.keep_above:
        return
    temperature = validation.temperature(trained.held_out())  # Every rank takes part in predicting.
    if validation.factory.dist.leads:
        _save(job, validation, trained, temperature)
    if job.kind == "final":
        _test(job, validation, trained, temperature)


def _train_heads(job: Job, validation: Validation, config: Any) -> Generator[EpochResult, None, _Trained]:
    started, device = time.perf_counter(), validation.factory.dist.device
    head, logits, candidates = pick_heads(validation, config, job.spec.objective)
    objective, scores = validation.score(logits, job.spec.objective)
    yield EpochResult(job.spec.train.epochs, objective, time.perf_counter() - started, scores, candidates=candidates)
    model = Classifier(torch.nn.Identity(), 0, head).requires_grad_(False)
    return _Trained(model, lambda inputs: model(inputs.to(device)), objective, lambda: logits)


def _train_epochs(
    job: Job, validation: Validation, method_class: type[Method], config: Settings
) -> Generator[EpochResult, None, _Trained]:
    """The models of all folds advance together, so that each epoch has a score and one checkpoint."""
    spec, started = job.spec, time.perf_counter()
    sets = validation.training_sets(method_class)
    methods = [factory.build(method_class, config, spec.train, spec.seed, guesses) for factory, guesses in sets]
    factory, method = sets[-1][0], methods[-1]
    if spec.train.head_start != "random":
        features = on_features(sources.cached(job.features), spec.model, factory.dist)
        for each, head in zip(
            methods, starting_heads(features, validation, spec.train.head_start == "plain"), strict=True
        ):
            start_as_linear(each.model.head, head)
    try:
        history, note = checkpoint.restore(methods, job.checkpoint_folder), ""
    except SafetensorError:
        history, note = [], f"The checkpoint of {job.name} is damaged, so that run starts again."
    yield from (EpochResult(**report) for report in history)
    started -= history[-1]["seconds"] if history else 0
    saved = -math.inf
    for index in range(len(history), spec.train.epochs):
        logged = [train_epoch(each, index, spec.seed) for each in methods][-1]
        objective, scores = validation.score(validation.held_out(methods), spec.objective)
        metrics = {f"train/{name}": mean for name, mean in logged.items()} | scores
        metrics |= diagnose(method, factory.train, factory.dataset)
        epoch = EpochResult(
            index + 1, objective, time.perf_counter() - started, metrics, factory.stage_curves * (not index)
        )
        history.append(dataclasses.asdict(epoch))
        if factory.dist.leads and time.monotonic() >= saved + job.out.write_interval:
            checkpoint.save(methods, history, job.checkpoint_folder)
            saved = time.monotonic()
        yield epoch if index else dataclasses.replace(epoch, picture=_picture(method.run.shown), note=note)
    # The last epoch gives both the score and the weights: picking the best epoch would fit the noise.
    predict = functools.partial(_predict_as_saved, method)
    return _Trained(method.model, predict, history[-1]["objective"], lambda: validation.held_out(methods))


def _predict_as_saved(method: Method, inputs: Tensor) -> Tensor:
    """Once training is over. The model's encoder takes its precision from the run."""
    run = method.run
    run.train = run.train.model_copy(update={"precision": full_precision(run.train.precision)})
    return run.predict(method.model, inputs)


def _save(job: Job, validation: Validation, trained: _Trained, temperature: float) -> None:
    factory = validation.factory
    spec, info = job.spec, factory.dataset.info
    framing = factory.dataset.framing
    resize = f"crop, {framing.crop[1]}" if framing.crop else "squash, bilinear"
    preprocessing = {"colour": "RGB", "shape": info["shape"], "resize": resize, **framing.record, "scale": [0, 1]}
    card = {
        "classes": info["classes"],
        "backbone": spec.model.backbone,
        "input_size": spec.model.input_size,
        "frozen": info.get("backbone"),
        "head_width": None if issubclass(find_method(spec.method), Heads) else factory.model.head_width,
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
    save_seen(job.model_folder, job.out, factory.dataset, trained_on.cpu().numpy())
    save_model(job.model_folder, trained.model, card, job.out)


def _test(job: Job, validation: Validation, trained: _Trained, temperature: float) -> None:
    factory = validation.factory
    test = factory.load(factory.dataset.unseal_test())
    logits = trained.predict(test.inputs)
    predictions, confidence = logits.argmax(dim=1), (logits.float() / temperature).softmax(dim=1).amax(dim=1)
    if isinstance(proxy := validation.proxy, RidgeProxies):
        guesses = proxy.best_scores(sources.cached(job.features), "test")
    else:
        guesses = proxy.probabilities(factory, test)
    hard = guesses.argmax(dim=1).to(predictions.device) != test.labels
    if factory.dist.leads:
        job.model_folder.write(layout.TESTED, per_image(predictions, confidence, test, hard, factory.dataset))
        scores = test_scores(predictions, test, hard, factory.dataset)
        job.model_folder.write_json(layout.RESULT, {"objective": trained.objective, **scores})


def _picture(rows: Tensor | None) -> bytes | None:
    """Images above, their partners below them, and the mixtures at the bottom, as a PNG."""
    if rows is None:
        return None
    sheet = rows.float().permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    image = Image.fromarray((sheet * 255).round().clamp(0, 255).to(torch.uint8).cpu().numpy())
    image.thumbnail((1024, 1024))
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
