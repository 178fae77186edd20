"""Roughly how long a search takes, and for `--dry-run` what `auto` stands for. Nothing is decoded or downloaded."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import corners
from raydebias.config.sections import DataSpec, ModelSpec, ResolvedProxy, TrainSpec
from raydebias.errors import InputError
from raydebias.examine.folds import scoring_folds
from raydebias.examine.proxies.registry import PROXIES
from raydebias.images.decoding.framing import natural_size
from raydebias.images.readers.choose import list_data
from raydebias.images.stored_rows import StoredData, stored_data
from raydebias.launch.capacity import this_machine
from raydebias.learners.registry import find_learner
from raydebias.models.backbones import make_encoder
from raydebias.models.choice import describe_model
from raydebias.models.classifier import make_head
from raydebias.search.spending import ROUNDS
from raydebias.store.folder import Folder
from raydebias.store.output import read_manifest
from raydebias.training.hardware import choose_device, describe_device, using_threads, with_precision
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
# How many trials of a batch take as long as one alone: by whether the network is a linear head.
BATCH_GAINS = {True: 6, False: 2}
FIXED_SECONDS = 35  # Imports, Ray's start and the report.
UNPRUNED = 0.7  # The share of its schedule that the average trial runs before ASHA stops it.
TIMED_VALUES = 2**19
USUAL_CONFLICT_SHARE = 0.05


@dataclass(frozen=True)
class _Data:
    trained: int
    others: int
    facts: DataFacts
    classes: int = 10


def preview(plan: Plan, out: Folder, cluster: str | None) -> Iterator[str]:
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
            f"{resolved.objective} objective; {_train(study, device).precision} on {describe_device(device)}."
        )
        if study.name in resolved.undecided and model.pretrained:
            lines.append("The images will decide whether to ignore the surroundings, which doubles the encoding.")
        elif model.ignores:
            lines.append(f"The models ignore {the(model.ignores)}. That takes more encoding than is counted below.")
    yield from dict.fromkeys(lines)
    try:
        slots = this_machine(plan.resources.device).per_trial(plan.resources).slots
    except InputError as error:
        yield f"No estimate for this machine: {error}"
        return
    if plan.search.concurrency != "auto":
        slots = min(slots, plan.search.concurrency)
    encoding, searching = _seconds(resolved, data, slots, device)
    line = f"Estimated time on this machine, {slots} at a time: roughly {_spoken(searching)}"
    if encoding:
        line += f", after {_spoken(encoding)} to encode any images that are not cached"
    yield f"{line}."


def seconds_on_cpus(prepared: Prepared, slots: int) -> float:
    data = {}
    for study in prepared.resolved.plan.studies:
        summary = prepared.data[study.name].summary
        trained = summary.sizes["train"]
        facts = DataFacts(summary.shape[-1], marked=False)
        data[study.data] = _Data(trained, sum(summary.sizes.values()) - trained, facts, len(summary.classes))
    with torch.random.fork_rng(devices=[]):
        return sum(_seconds(prepared.resolved, data, slots, torch.device("cpu")))


def _seconds(resolved: Resolved, data: dict[DataSpec, _Data], slots: int, device: torch.device) -> tuple[float, float]:
    """To encode the images, and for the search."""
    search = resolved.plan.search
    timer = _Timer(device)
    encodings = {}
    proxies = {}
    training = 0.0
    for study in resolved.plan.studies:
        found = data[study.data]
        side = found.facts.side
        train = _train(study, device)
        model, proxy = resolved.choices[study.name]
        kind = PROXIES[proxy.kind]
        if model.frozen or kind.reads_features:
            encodings[study.data.source, model] = (found.trained + found.others) * timer.encoding(model, side, train)
            head_step = timer.step(model.model_copy(update={"frozen": True}), side, train)
            proxies[str(study.cell)] = kind.cost(found.trained, found.classes) * head_step
        learner = find_learner(study.method)
        models = 1.0
        if learner.seeded:
            in_trial, in_final = _networks(study, found, proxy)
            trials = study.budget(search) * (UNPRUNED if search.grace < 1 else 1)
            if search.batch != 1 and study.budget(search) > ROUNDS * 2 and learner.stacks(study.tree, model):
                trials /= BATCH_GAINS[model.frozen and not model.head_width]
            models = (in_trial * trials + in_final * search.final_seeds) / slots
        training += models * learner.cost(study.tree, found.trained, found.classes) * timer.step(model, side, train)
    return sum(encodings.values()), FIXED_SECONDS + sum(proxies.values()) + training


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


def _train(study: StudySpec, device: torch.device) -> TrainSpec:
    return with_precision(TrainSpec(**next(corners(study.tree["train"]))), device)


def _networks(study: StudySpec, data: _Data, proxy: ResolvedProxy) -> tuple[int, int]:
    """How many a trial trains, and how many a final run. The conflicts are not yet known, so they are guessed."""
    share = 1 - study.data.bias_ratio if study.data.source in GENERATED_SIZES else USUAL_CONFLICT_SHARE
    folds = scoring_folds(proxy, round(share * data.trained), round(share * data.others / 2), evidence=1)
    if not folds:
        return 1, 1
    if folds == proxy.cv_folds:
        return folds + 1, folds + 1
    return folds, folds + 1


class _Timer:
    """Times each network once, with random weights and a small batch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._encoders: dict[object, tuple[nn.Module, int]] = {}
        self._seconds: dict[object, float] = {}

    def encoding(self, model: ModelSpec, side: int, train: TrainSpec) -> float:
        """For one image, on all cores."""
        encoder, _ = self._encoder(model, side)
        images = torch.rand(max(TIMED_VALUES // 3 // (model.input_size or side) ** 2, 2), 3, side, side)
        with torch.no_grad():
            return self._time(("encode", model, side), train, lambda: encoder(images.to(self.device))) / len(images)

    def step(self, model: ModelSpec, side: int, train: TrainSpec) -> float:
        """For one batch, on one core."""
        encoder, features = self._encoder(model, side)
        shape = (features,) if model.frozen else (3, side, side)
        inputs = torch.rand(min(train.batch_size, max(2 * TIMED_VALUES // math.prod(shape), 2)), *shape).to(self.device)
        head = make_head(features, int(model.head_width), 10)
        network = head if model.frozen else nn.Sequential(encoder, head)
        network.to(self.device)
        with using_threads(1):
            seconds = self._time((model, side, len(inputs)), train, lambda: network(inputs).sum().backward())
        return 1.5 * seconds * train.batch_size / len(inputs) + 5e-4  # With its batch, optimiser and validation.

    def _encoder(self, model: ModelSpec, side: int) -> tuple[nn.Module, int]:
        if (model, side) not in self._encoders:
            encoder, features = make_encoder(model.backbone, (3, side, side), False, model.input_size)
            self._encoders[model, side] = encoder.to(self.device), features
        return self._encoders[model, side]

    def _time(self, key: object, train: TrainSpec, work: Callable[[], object]) -> float:
        if (key, train.precision) not in self._seconds:
            times = []
            for _ in range(3):
                started = time.perf_counter()
                with torch.autocast(self.device.type, torch.bfloat16, train.precision == "bf16"):
                    work()
                if self.device.type == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - started)
            self._seconds[key, train.precision] = min(times)
        return self._seconds[key, train.precision]


def _spoken(seconds: float) -> str:
    if seconds < 100:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
