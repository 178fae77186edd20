"""Roughly what a search takes and costs, and for `--dry-run` what `auto` stands for. No image is decoded."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import optuna
import torch

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import corners
from raydebias.config.sections import DataSpec, ResolvedModel, ResolvedProxy, SearchSpec, TrainSpec
from raydebias.errors import InputError
from raydebias.examine.folds import scoring_folds
from raydebias.examine.proxies.registry import PROXIES
from raydebias.images.decoding.framing import natural_size
from raydebias.images.readers.choose import list_data
from raydebias.images.stored_rows import StoredData, stored_data
from raydebias.launch.capacity import (
    LAUNCHER_FILE,
    NODE_START_SECONDS,
    Capacity,
    launcher_workers,
    this_machine,
    worth_asking,
)
from raydebias.launch.cluster import CORES_LIKE_A_GPU
from raydebias.launch.cluster_file import ClusterFile
from raydebias.learners.epochs import EpochLearner
from raydebias.learners.registry import find_learner
from raydebias.methods.registry import find_method
from raydebias.models import siglip
from raydebias.models.choice import describe_model
from raydebias.search.pace import Pace, Timer
from raydebias.search.spending import ROUNDS
from raydebias.search.study import draw_config, quiet_optuna
from raydebias.selection.pruning import MIN_RIVALS, Rungs
from raydebias.store.folder import Folder
from raydebias.store.output import read_manifest
from raydebias.training.hardware import choose_device, describe_device, precision_on, using_threads
from raydebias.trials.inputs import Prepared
from raydebias.trials.known_bias import is_marked
from raydebias.trials.resolve import DataFacts, Resolved, resolve
from raydebias.wording.findings import the

# Training images, their side, and the other images, for data that is generated.
GENERATED_SIZES = {
    "colored-digits": (23_000, 16, 12_940),
    "colored-mnist": (55_000, 28, 15_000),
    "corrupted-cifar10": (45_000, 32, 15_000),
}
DIGITS = ("colored-digits", "colored-mnist")  # A proxy errs on little but their true conflicts.
# How many trials of a batch take as long as one alone: by whether the network is a linear head.
BATCH_GAINS = {True: 6, False: 2}
USUAL_CONFLICT_SHARE = 0.15  # On photos, a proxy's ordinary errors count as conflicts too.
FIXED_SECONDS = 15  # Imports, Ray's start and the report.
GROUP_SECONDS = 20  # Ray Train's start.
EPOCH_SECONDS = 0.02  # Its score, checkpoint and report.
RUN_SECONDS = 0.15  # Building and saving a model.
EXCHANGE_SECONDS = 0.003  # What several workers add to a step.
EXAMINING = 1.5  # The examination also encodes edited copies of some images.
DRAWS = 3  # Of a study's settings, which are timed.


@dataclass(frozen=True)
class _Data:
    trained: int
    others: int
    facts: DataFacts
    classes: int = 10


@dataclass(frozen=True)
class _Work:
    """In the seconds of one slot."""

    encoding: float
    before: float  # What no trial can run beside.
    runs: list[float]

    def searching(self, slots: int) -> float:
        return self.before + max([sum(self.runs) / slots, *self.runs])

    def seconds(self, slots: int) -> float:
        return self.encoding / slots + self.searching(slots)


def preview(plan: Plan, out: Folder, cluster_file: str | None) -> Iterator[str]:
    cluster = ClusterFile.read(cluster_file) if cluster_file else None
    if not cluster and launcher_workers(Path(LAUNCHER_FILE).expanduser()):
        with contextlib.suppress(InputError):  # The head of another kind of cluster gets no price.
            cluster = ClusterFile.read(LAUNCHER_FILE)
    device = choose_device("auto" if plan.resources.gpus else "cpu")
    stored = read_manifest(out)
    by_study = stored_data(stored, plan, out)
    began_on = {study.data: by_study.get(study.name) for study in plan.studies}
    try:
        data = {spec: _look_at(spec, began_on[spec]) for spec in began_on}
    except InputError as error:
        yield f"No estimate, since the data cannot be read here: {error}"
        return
    resolved = resolve(plan, {study.name: data[study.data].facts for study in plan.studies}, stored)
    lines = []
    for study in resolved.plan.studies:
        model, proxy = resolved.choices[study.name]
        side = data[study.data].facts.side
        lines.append(
            f"Resolved: {describe_model(model)}; images at {side}×{side}; {proxy.kind} proxy; "
            f"{resolved.objective} objective; {precision_on(_precision(study), device)} on {describe_device(device)}."
        )
        if study.name in resolved.undecided and model.pretrained:
            lines.append("The images will decide whether to ignore the surroundings, which doubles the encoding.")
        elif model.ignores:
            lines.append(f"The models ignore {the(model.ignores)}. That takes more encoding than is counted below.")
    yield from dict.fromkeys(lines)
    try:
        work = _work(resolved, data, device)
    except Exception as error:  # A plug-in may need real images.
        yield f"No estimate, since a method could not be timed on noise: {error}"
        return
    yield _on_this_machine(work, plan)
    if cluster:
        yield _on_a_cluster(work, plan, cluster, device)


def _on_this_machine(work: _Work, plan: Plan) -> str:
    try:
        slots = _slots(plan, this_machine(plan.resources.device).per_trial(plan.resources).slots)
    except InputError as error:
        return f"No estimate for this machine: {error}"
    line = f"Estimated time on this machine, {slots} at a time: roughly {_spoken(work.searching(slots))}"
    if work.encoding:
        line += f", after {_spoken(work.encoding / slots)} to encode any images that are not cached"
    return f"{line}. That is {work.seconds(slots) / 3600:,.2f} node-hours."


def _on_a_cluster(work: _Work, plan: Plan, cluster: ClusterFile, device: torch.device) -> str:
    """As a search asks for nodes: the head alone for short work, and otherwise the smallest workers first."""
    try:
        cluster.check_prices()
        head, *workers = cluster.kinds.values()
        each = Capacity([head], [head, *workers]).per_trial(plan.resources)
    except InputError as error:
        return f"No estimate for the cluster: {error}"
    on_head = _slots(plan, head.workers(each.cpus, 0) // each.workers)
    if on_head and plan.resources.gpus in ("auto", 0) and work.seconds(on_head) < NODE_START_SECONDS:
        hours = work.seconds(on_head) / 3600
        return f"On the cluster, the head does it alone: {hours:,.2f} node-hours, or ${hours * (head.price or 0):,.2f}."

    def bill(speed: float) -> str:
        slots = _slots(plan, each.slots)
        if plan.search.concurrency == "auto":
            slots = worth_asking(work.seconds(1) / speed, 0, slots)
        hours = (NODE_START_SECONDS + work.seconds(slots) / speed) / 3600
        prices = []
        lacking = slots * each.workers - head.workers(each.cpus, each.gpus)
        for kind in sorted(workers, key=lambda kind: kind.price or 0):
            on_one = kind.workers(each.cpus, each.gpus) // kind.count
            count = min(max(math.ceil(lacking / on_one), 0), kind.count) if on_one else 0
            prices += [kind.price or 0] * count
            lacking -= count * on_one
        billed = hours + cluster.config["idle_timeout_minutes"] / 60
        dollars = hours * (head.price or 0) + billed * sum(prices)
        return f"{_spoken(3600 * hours)}, {hours + billed * len(prices):,.1f} node-hours and ${dollars:,.2f}"

    lead = f"On the cluster, at its on-demand prices of {cluster.provider['prices_from']}: roughly"
    if not each.gpus or device.type == "cuda":
        return f"{lead} {bill(1)}."
    return (
        f"{lead} {bill(CORES_LIKE_A_GPU)} if a GPU is as quick as {CORES_LIKE_A_GPU} of these cores, as for a deep "
        f"network. If it is as quick as one, as for a small network or a head: {bill(1)}."
    )


def _slots(plan: Plan, most: int) -> int:
    return most if plan.search.concurrency == "auto" else min(most, plan.search.concurrency)


def seconds_on_cpus(prepared: Prepared, slots: int) -> float:
    data = {}
    for study in prepared.resolved.plan.studies:
        summary = prepared.data[study.name].summary
        trained = summary.sizes["train"]
        facts = DataFacts(summary.shape[-1], marked=False)
        data[study.data] = _Data(trained, sum(summary.sizes.values()) - trained, facts, len(summary.classes))
    try:
        return _work(prepared.resolved, data, torch.device("cpu")).seconds(slots)
    except Exception:  # A plug-in may need real images.
        return math.inf


def _work(resolved: Resolved, data: dict[DataSpec, _Data], device: torch.device) -> _Work:
    plan = resolved.plan
    timer = Timer(device)
    encodings = {}
    proxies = {}
    runs: list[float] = []
    with using_threads(plan.resources.cpus), torch.random.fork_rng(devices=[]):
        for study in plan.studies:
            found = data[study.data]
            side = found.facts.side
            model, proxy = resolved.choices[study.name]
            kind = PROXIES[proxy.kind]
            if model.frozen or kind.reads_features:
                passes = EXAMINING if kind.reads_features or model.reads_names else 1
                encodings[study.data.source, model] = passes * _encoding(timer, model, found, _precision(study))
            plain = {"train": {"precision": _precision(study)}}
            sees = model.model_copy(update={"frozen": model.frozen or kind.reads_features})
            step = timer.pace(find_method("erm"), plain, sees, side, found.classes).training * TrainSpec().batch_size
            proxies[str(study.cell)] = kind.cost(proxy, found.trained, found.classes) * step
            learner = find_learner(study.method)
            if isinstance(learner, EpochLearner):
                runs += _runs(timer, learner, study, resolved, found)
            else:
                runs += [learner.cost(found.trained, found.classes) * step] * (1 + bool(plan.search.final_seeds))
    fixed = FIXED_SECONDS + GROUP_SECONDS * (plan.resources.workers > 1)
    return _Work(sum(encodings.values()), fixed + next(iter(proxies.values())), [*list(proxies.values())[1:], *runs])


def _encoding(timer: Timer, model: ResolvedModel, data: _Data, precision: str) -> float:
    """Test images, which are about half of the others, are never encoded in bf16."""
    backbones = [(model.backbone, model.input_size), *[(siglip.NAME, None)] * model.reads_names]
    counts = {precision: data.trained + data.others / 2}
    counts["fp32"] = counts.get("fp32", 0) + data.others / 2
    seconds = 0.0
    for backbone, input_size in backbones:
        for wanted, count in counts.items():
            seconds += count * timer.encoding(backbone, data.facts.side, input_size, wanted)[0]
    return seconds


def _runs(timer: Timer, learner: EpochLearner, study: StudySpec, resolved: Resolved, data: _Data) -> list[float]:
    """The seconds of each trial and final run."""
    search = resolved.plan.search
    workers = resolved.plan.resources.workers
    model, proxy = resolved.choices[study.name]
    budget = study.budget(search)
    with quiet_optuna():
        sampler = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    configs = [draw_config(sampler.ask(), study.tree) for _ in range(min(budget, DRAWS))]
    paces = [timer.pace(learner.method, config, model, data.facts.side, data.classes) for config in configs]
    trains = [TrainSpec(**config["train"]) for config in configs]
    held_out, in_trial, in_final = _networks(study, data, proxy)

    def seconds(train: TrainSpec, pace: Pace, images: float) -> float:
        steps = max(images / train.batch_size, train.min_steps)
        step = min(train.batch_size, images) * pace.training / workers + EXCHANGE_SECONDS * (workers > 1)
        return train.epochs * (steps * step + held_out * pace.predicting + EPOCH_SECONDS)

    def of_networks(sizes: list[float]) -> tuple[float, float]:
        """For their epochs, and for their first stages."""
        epochs = fmean(sum(seconds(*each, size) for size in sizes) for each in zip(trains, paces, strict=True))
        return epochs, sum(sizes) * fmean(sum(pace.stages.values()) for pace in paces)

    training, stages = of_networks(in_trial)
    training *= _unpruned(search, budget, trains[0].epochs)
    if search.batch != 1 and workers == 1 and budget > ROUNDS * 2 and learner.stacks(study.tree, model):
        training /= BATCH_GAINS[model.frozen and not model.head_width]
    share_stages = all(pace.stages.keys() == paces[0].stages.keys() for pace in paces)
    trials = [RUN_SECONDS + training + stages * (number == 0 or not share_stages) for number in range(budget)]
    final = RUN_SECONDS + sum(of_networks(in_final)) + data.others * paces[0].predicting
    return trials + [final] * search.final_seeds


def _unpruned(search: SearchSpec, budget: int, epochs: int) -> float:
    """The share of its epochs that the average trial runs. Each rung stops half of those that have enough rivals."""
    share = 0.0
    going_on = float(budget)
    reached = 0.0
    for rung in (*Rungs(search.grace).scores, 1):
        end = math.ceil(rung * epochs) / epochs
        share += (end - reached) * going_on / budget
        reached = end
        going_on -= max(going_on - MIN_RIVALS, 0) / 2
    return share


def _precision(study: StudySpec) -> str:
    return next(corners(study.tree["train"]))["precision"]


def _look_at(spec: DataSpec, began_on: StoredData | None) -> _Data:
    if spec.source in GENERATED_SIZES:
        trained, side, others = GENERATED_SIZES[spec.source]
        return _limited(spec, trained, others, DataFacts(side, marked=False), classes=10)
    images = list_data(spec, resumed=began_on is not None)
    splits = {item.split for item in images.items}
    share = 1.0
    if "test" not in splits:
        share -= spec.test_share
    if "val" not in splits:
        share -= spec.val_share
    trained = round(share * sum(item.split in ("", "train") for item in images.items))
    pooled = images.where(images.splits != "test")
    fixed_side = began_on.summary.shape[-1] if began_on else spec.image_size
    facts = DataFacts(fixed_side or natural_size(images, spec), is_marked(pooled))
    return _limited(spec, trained, len(images.items) - trained, facts, len({item.label for item in pooled.items}))


def _limited(spec: DataSpec, trained: int, others: int, facts: DataFacts, classes: int) -> _Data:
    if spec.max_images:
        trained = min(trained, spec.max_images)
        others = min(others, 2 * spec.max_images)
    return _Data(trained, others, facts, classes)


def _networks(study: StudySpec, data: _Data, proxy: ResolvedProxy) -> tuple[float, list[float], list[float]]:
    """How many images score a network, and on how many each network of a trial and of a final run trains.

    The conflicts are not yet known, so they are guessed.
    """
    share = 1 - study.data.bias_ratio if study.data.source in DIGITS else USUAL_CONFLICT_SHARE
    val = data.others / (3 if study.data.source in GENERATED_SIZES else 2)
    folds = scoring_folds(proxy, round(share * data.trained), round(share * val), evidence=1)
    if not folds:
        return val, [data.trained], [data.trained]
    pooled = data.trained + val
    held_out = pooled / proxy.cv_folds
    in_final = [pooled - held_out] * folds + [pooled]
    return held_out, in_final if folds == proxy.cv_folds else in_final[:-1], in_final


def _spoken(seconds: float) -> str:
    if seconds < 300:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
