"""One call trains: the same under pytest, in a Tune trial and in a Ray Train worker."""

import copy
from collections.abc import Generator, Iterator, Mapping

from raydebias.config.plan import portable_name
from raydebias.data import sources
from raydebias.data.seen import save_seen
from raydebias.learners.base import EpochResult, Round, Task, Trained
from raydebias.learners.registry import find_learner
from raydebias.models.familiarity import Familiarity
from raydebias.models.nuisances.registry import Ignored, in_order
from raydebias.models.saved import save_model
from raydebias.parallel import DistContext, PeerLostError
from raydebias.selection.examination import ORIGINAL, Examination, changed_share
from raydebias.selection.proxies.base import ProxyInputs
from raydebias.selection.proxies.registry import fit_proxy, load_proxy, save_proxy
from raydebias.selection.pruning import can_be_pruned
from raydebias.selection.validation import Validation
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.rows import RELIANCE
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import with_precision
from raydebias.trials.failure import Printed, failure
from raydebias.trials.familiarity import fit_familiarity, unfamiliar_share
from raydebias.trials.job import ALWAYS, KEPT_MODELS, Job, JobResult, Report
from raydebias.trials.scores import per_image, test_scores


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
    inputs = ProxyInputs(
        sources.cached(job.dataset), sources.cached(job.features), spec.model, spec.proxy, spec.train, dist
    )
    if job.kind == "proxy":
        examination = _examination(job)
        proxy = fit_proxy(inputs, job.cues, examination.survey if examination else None)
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
    factory = MethodFactory(inputs.trained, spec.model, inputs.dist, pooled=True)
    return Validation(factory, proxy, spec.proxy, final=job.kind == "final", seed=spec.seed)


def _task(job: Job, validation: Validation, inputs: ProxyInputs) -> Task:
    spec = job.spec
    config = find_learner(spec.method).Config(**spec.params)
    return Task(config, spec.train, spec.seed, spec.objective, validation, inputs.features, job.checkpoint_folder)


def _train(job: Job, inputs: ProxyInputs) -> Iterator[EpochResult]:
    validation = _validation(job, inputs)
    trained = yield from find_learner(job.spec.method).learn(_task(job, validation, inputs))
    if job.keep_above is None or trained.objective > job.keep_above:
        _finish(job, inputs, validation, trained)


def _train_batch(job: Job, inputs: ProxyInputs) -> Iterator[Round]:
    validation = _validation(job, inputs)
    tasks = {number: _task(trial, validation, inputs) for number, trial in job.trials.items()}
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
        familiarity = fit_familiarity(trained.model, inputs.trained, spec, ignored)
    if dist.leads:
        _save(job, validation, trained, temperature, examination, familiarity)
    if job.kind == "final":
        measured = _reliance(trained, examination) if examination else {}
        if familiarity:
            test = inputs.trained.unseal_test().inputs
            measured["test_unfamiliar_share"] = unfamiliar_share(familiarity, trained.model, test, spec, ignored)
        _test(job.model_folder, inputs, validation, trained, temperature, measured)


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
    info = factory.dataset.info
    framing = factory.dataset.framing
    resize = f"crop, {framing.crop[1]}" if framing.crop else "squash, bilinear"
    shape = [3, zoom * framing.size, zoom * framing.size]
    preprocessing = {"colour": "RGB", "shape": shape, "resize": resize, **framing.record, "scale": [0, 1]}
    card = {
        "classes": info["classes"],
        "backbone": spec.model.backbone,
        "input_size": spec.model.input_size,
        "frozen": info.get("backbone"),
        "ignores": in_order(spec.model.ignores),
        "zoom": zoom,
        "first_look": info.get("first_look"),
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
    save_seen(job.model_folder, job.out, factory.dataset, trained_on.cpu().numpy())
    save_model(job.model_folder, trained.model, card, job.out, ignored, familiarity)


def _reliance(trained: Trained, examination: Examination) -> dict[str, float]:
    """By their columns in results.csv."""
    logits = {name: trained.predict(inputs) for name, inputs in sorted(examination.inputs.items())}
    names = in_order(logits.keys() - {ORIGINAL})
    return {f"{RELIANCE}{name}": changed_share(logits[ORIGINAL], logits[name]) for name in names}


def _test(
    folder: Folder,
    inputs: ProxyInputs,
    validation: Validation,
    trained: Trained,
    temperature: float,
    measured: dict[str, float],
) -> None:
    dataset = inputs.trained
    test = validation.factory.load(dataset.unseal_test())
    logits = trained.predict(test.inputs)
    predictions = logits.argmax(dim=1)
    confidence = (logits.float() / temperature).softmax(dim=1).amax(dim=1)
    conflicts = validation.proxy.predict_test(inputs).to(predictions.device) != test.labels
    if inputs.dist.leads:
        folder.write(layout.TESTED, per_image(predictions, confidence, test, conflicts, dataset))
        scores = test_scores(predictions, test, conflicts, dataset)
        folder.write_json(layout.RESULT, {"objective": trained.objective, **scores, **measured})
