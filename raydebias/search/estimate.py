"""For `--dry-run`: what `auto` stands for, and roughly how long a search takes. Nothing is decoded or downloaded."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import nn

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import corners
from raydebias.config.sections import DataSpec, ModelSpec, ProxySpec, TrainSpec
from raydebias.data.framing import natural_size
from raydebias.data.readers.choose import list_data
from raydebias.errors import InputError
from raydebias.launch.capacity import this_machine
from raydebias.methods.heads import Heads
from raydebias.models.backbones import make_encoder
from raydebias.models.choice import describe_model
from raydebias.models.classifier import two_layer_head
from raydebias.selection.folds import scoring_folds
from raydebias.selection.ridge import bank_for
from raydebias.training.hardware import choose_device, describe_device, with_precision
from raydebias.trials.choices import Recorded, resolve
from raydebias.trials.known_bias import FEWEST_MARKS

# Training images, their side, and the other images, for data that is generated.
GENERATED = {
    "colored-digits": (23_000, 16, 12_940),
    "colored-mnist": (55_000, 28, 15_000),
    "corrupted-cifar10": (45_000, 32, 15_000),
}
# A step, in ERM steps. The bank of heads takes this many for each image, class, η and penalty.
STEP_COSTS = {"erm": 1.0, "logit_adjust": 1.1, "meta_mixup": 3.5}
OTHER_STEP_COST, BANK_STEPS = 2.0, 0.07
# Imports, Ray's start and the report; and the share of its schedule that the average trial runs before ASHA stops it.
FIXED_SECONDS, UNPRUNED = 35, 0.7
TIMED_VALUES = 2**19
USUAL_HARD_SHARE = 0.05


@dataclass(frozen=True)
class _Data:
    trained: int
    side: int
    others: int
    marked: bool = False
    classes: int = 10


def preview(plan: Plan, recorded: Recorded) -> Iterator[str]:
    device = choose_device("auto" if plan.resources.gpus else "cpu")
    try:
        data = {spec: _look_at(spec) for spec in dict.fromkeys(study.data for study in plan.studies)}
    except InputError as error:
        yield f"No estimate, since the data cannot be read here: {error}"
        return
    objective = plan.search.objective
    if objective == "auto":
        objective = "group_mean" if all(each.marked for each in data.values()) else "blind"
    models, proxies = {}, {}
    for study in plan.studies:
        models[study.name], proxies[study.name] = resolve(plan, study, data[study.data].side, objective, recorded)
    lines = (
        f"Resolved: {describe_model(models[study.name])}; images at {data[study.data].side}×{data[study.data].side}; "
        f"{proxies[study.name].kind} proxy; {objective} objective; "
        f"{_train(study, device).precision} on {describe_device(device)}."
        for study in plan.studies
    )
    yield from dict.fromkeys(lines)
    try:
        slots = this_machine(plan.resources.device).per_trial(plan.resources).slots
    except InputError as error:
        yield f"No estimate for this machine: {error}"
        return
    slots = slots if plan.search.concurrency == "auto" else min(slots, plan.search.concurrency)
    timer, encoding, banks, training = _Timer(device), {}, {}, 0.0
    for study in plan.studies:
        found, model, train = data[study.data], models[study.name], _train(study, device)
        proxy, head = proxies[study.name], model.model_copy(update={"frozen": True})
        if model.frozen or proxy.kind == "ridge":
            encoding[study.data.source, model] = (found.trained + found.others) * timer.encoding(
                model, found.side, train
            )
        if proxy.kind == "ridge":
            bank = Heads.Config() if study.method == "heads" else bank_for(found.trained, found.classes)
            steps = BANK_STEPS * len(bank.etas) * len(bank.penalties) * found.trained * found.classes
            banks[str(study.cell), str(bank)] = steps * timer.step(head, found.side, train)
        in_trial, in_final = _networks(study, found, proxy)
        runs = in_trial * study.budget(plan.search) * (UNPRUNED if plan.search.grace < 1 else 1)
        runs += in_final * plan.search.final_seeds
        training += runs * _steps(study, found) * timer.step(model, found.side, train) / slots
    first = f", after {_spoken(sum(encoding.values()))} to encode any images that are not cached" if encoding else ""
    total = FIXED_SECONDS + sum(banks.values()) + training
    yield f"Estimated time on this machine, {slots} at a time: roughly {_spoken(total)}{first}."


def _look_at(spec: DataSpec) -> _Data:
    if spec.source in GENERATED:
        trained, side, others = GENERATED[spec.source]
        return _Data(min(trained, spec.max_images or trained), side, min(others, 2 * (spec.max_images or others)))
    listing = list_data(spec)
    splits = {item.split for item in listing.items}
    share = 1 - spec.test_share * ("test" not in splits) - spec.val_share * ("val" not in splits)
    trained = round(share * sum(item.split in ("", "train") for item in listing.items))
    pooled = [item for item in listing.items if item.split != "test"]
    bias = Counter(item.bias for item in pooled)
    marked = bias.pop("", 0) or any("bias" in listing.corrections.get(item.name, {}) for item in pooled)
    marked = marked and sum(count >= FEWEST_MARKS for count in bias.values()) > 1
    others, limit = len(listing.items) - trained, spec.max_images or len(listing.items)
    side, classes = spec.image_size or natural_size(listing, spec), len({item.label for item in pooled})
    return _Data(min(trained, limit), side, min(others, 2 * limit), bool(marked), classes)


def _train(study: StudySpec, device: torch.device) -> TrainSpec:
    return with_precision(TrainSpec(**next(corners(study.tree["train"]))), device)


def _networks(study: StudySpec, data: _Data, proxy: ProxySpec) -> tuple[int, int]:
    """How many a trial trains, and how many a final run. The hard images are not yet known, so they are guessed."""
    share = 1 - study.data.bias_ratio if study.data.source in GENERATED else USUAL_HARD_SHARE
    folds = scoring_folds(proxy, round(share * data.trained), round(share * data.others / 2), evidence=1)
    if not folds:
        return 1, 1
    return folds + 1 if folds == proxy.cv_folds else folds, folds + 1


def _steps(study: StudySpec, data: _Data) -> float:
    """Of one network, in ERM steps at the first corner's batch size."""
    if study.method == "heads":
        return 0  # The proxy's job has trained the bank.
    trains = [TrainSpec(**corner) for corner in corners(study.tree["train"])]
    images = fmean(train.epochs * max(data.trained, train.min_steps * train.batch_size) for train in trains)
    return images / trains[0].batch_size * STEP_COSTS.get(study.method, OTHER_STEP_COST)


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
        network = nn.Sequential(*[encoder] * (not model.frozen), two_layer_head(features, model.head_width, 10))
        network.to(self.device)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            seconds = self._time((model, side, len(inputs)), train, lambda: network(inputs).sum().backward())
        finally:
            torch.set_num_threads(threads)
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
