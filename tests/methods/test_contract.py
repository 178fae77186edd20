"""What every registered method must do."""

import typing

import pytest
import torch
from torch.overrides import TorchFunctionMode

from raydebias import RunError, load_model
from raydebias.config.planner import kinds_of
from raydebias.config.ranges import flatten
from raydebias.config.sections import TrainSpec
from raydebias.images.batches import BiasBatch
from raydebias.methods.registry import BUILT_IN, find_method
from raydebias.models.saved import save_model
from raydebias.parallel import DistContext, join_by_file
from raydebias.store.folder import Folder
from raydebias.training import checkpoint
from raydebias.training.loop import train_epoch
from tests.helpers import build, digits, trained
from tests.methods.test_debiasing import EXCEPTIONS


def variants(name):
    """The defaults, and each other kind of each nested field."""
    config = find_method(name).Config
    others = [
        {field: {"kind": kind}}
        for field in config.model_fields
        for kind in kinds_of(config, field)
        if kind != config.model_fields[field].default.kind
    ]
    return [{}, *others]


CASES = [(name, params) for name in BUILT_IN for params in variants(name)]
every_case = pytest.mark.parametrize(
    ("name", "params"), CASES, ids=[f"{n}{list(flatten(p).values())}" for n, p in CASES]
)
INDEXING = ("index_select", "__len__", "__get__")
every_method = pytest.mark.parametrize("name", BUILT_IN)


def weights(method):
    return torch.cat([parameter.detach().flatten() for parameter in method.model.parameters()])


def other_value(model, field, value):
    info = model.model_fields[field]
    special = {
        "backbone": "convnet",
        "check_every": 1,
        "precision": "bf16",
        "max_epochs": 1,
        "min_steps": 10,
        "negatives": 1,
        "pool": 16,
        "hard_share": 0.5,
        "jitter": 0.3,
        "warmup": 0.9,
        "average": 0.9,
        "clip": 1e-3,
    }
    if field in special:
        return special[field]
    if typing.get_origin(info.annotation) is typing.Literal:
        return next(option for option in typing.get_args(info.annotation) if option != value)
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value / 8


@pytest.mark.parametrize("name", ["erm", *EXCEPTIONS])
def test_a_method_that_beats_no_strong_shortcut_still_learns_under_a_weak_one(name):
    dataset = digits(2000, 0.5)
    method = trained(name, dataset=dataset, epochs=5, lr=3e-3)
    predictions = method.run.predict(method.model, dataset.val.inputs).argmax(dim=1)
    conflicting = dataset.val.bias != dataset.val.labels
    # Colour alone scores 0 on these, and chance 0.1.
    assert (predictions == dataset.val.labels)[conflicting].float().mean() > 0.3


@pytest.mark.parametrize(("name", "loaded"), [("erm", 30), ("mixup", 60)])
def test_a_worker_loads_only_its_own_rows_unless_the_method_mixes_them(name, loaded):
    batch = next(build(name, dist=DistContext(rank=1, size=2), crop=1).batches())
    assert batch.inputs.flatten(1).any(dim=1).tolist() == [False] * (60 - loaded) + [True] * loaded


@every_method
def test_no_step_reads_every_row(name):
    class Scans(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            sizes = [size for each in arguments if isinstance(each, torch.Tensor) for size in each.shape]
            self.count += 2000 in sizes and "item__" not in function.__name__ and function.__name__ not in INDEXING
            return function(*arguments, **options or {})

    method = build(name, dataset=digits(2000, 0.5), batch_size=8)
    method.run.step, batch = 1, next(method.batches())
    with Scans() as mode:
        list(method.updates(batch))
    assert mode.count == 0


@every_case
def test_resumed_equals_uninterrupted(name, params, tmp_path):
    options = {"precision": "auto", "crop": 1, "epochs": 2, "average": 0.8, "accumulate": 2}
    first = build(name, params, **options)
    train_epoch(first, 0, 0)
    checkpoint.save([first], [{}], Folder.at(tmp_path))
    torch.manual_seed(123)
    second = build(name, params, **options)
    assert checkpoint.restore([second], Folder.at(tmp_path)) == [{}]
    train_epoch(second, 1, 0)
    torch.testing.assert_close(second.state_dict(), trained(name, params, **options).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_resnet_resumes_with_its_running_statistics(optimizer, tmp_path):
    options = {"backbone": "test_resnet", "optimizer": optimizer, "dataset": digits(60), "batch_size": 30}
    options["average"] = 0.8
    first, second = build("erm", **options), build("erm", **options)
    train_epoch(first, 0, 0)
    checkpoint.save([first], [], Folder.at(tmp_path))
    checkpoint.restore([second], Folder.at(tmp_path))
    train_epoch(second, 1, 0)
    torch.testing.assert_close(second.state_dict(), trained("erm", **options).state_dict(), rtol=0, atol=0)


@every_method
def test_one_seed_gives_one_result(name):
    first, again, other = (weights(trained(name, seed=seed, epochs=1)) for seed in (41, 41, 42))
    assert torch.equal(first, again) and not torch.equal(first, other)


@every_case
def test_every_field_changes_the_run(name, params):
    config = find_method(name).Config(**params)
    values, before = config.model_dump(), weights(trained(name, params))
    changes = {}
    for field, value in values.items():
        if isinstance(value, dict) and (field in params or not params):
            nested = type(getattr(config, field))
            changes |= {
                f"{field}.{key}": {field: value | {key: other_value(nested, key, item)}}
                for key, item in value.items()
                if key != "kind"
            }
        elif not params:
            changes[field] = {field: other_value(type(config), field, value)}
    if params and params != {"split": {"kind": "oracle"}}:  # The stand-in proxy is an oracle too.
        changes["kind"] = {field: type(config)().model_dump()[field] for field in params}
    ignored = [key for key, change in changes.items() if torch.equal(before, weights(trained(name, params | change)))]
    assert not ignored


@pytest.mark.parametrize("name", ["erm", "meta_mixup", "lff"])  # The loop is shared: one model, a meta step, and two.
def test_every_train_field_changes_the_run(name):
    base = {"epochs": 1, "min_steps": 1, "batch_size": 128, "precision": "fp32", "weight_decay": 0.1}
    before = weights(trained(name, **base))
    for field, value in TrainSpec(**base).model_dump(exclude={"trained_blocks", "head_start", "probe"}).items():
        change = {field: 64 if field == "batch_size" else other_value(TrainSpec, field, value)}
        assert not torch.equal(before, weights(trained(name, **base | change))), field


@every_case
def test_bias_labels_reach_only_those_that_declare_them(name, params):
    method = build(name, params)
    declared = method.reads_bias(method.config)
    assert declared == (
        name in ("group_dro", "end", "repair") or {"oracle", "bias_labels"} & {*flatten(params).values()} != set()
    )
    assert isinstance(method.run.batch(torch.arange(4)), BiasBatch) == declared
    if not declared:
        assert not hasattr(next(method.batches()), "bias")
        assert method.run.conflicting is None
        with pytest.raises(RunError, match="reads_bias"):
            _ = method.run.bias


@every_method
def test_its_saved_model_predicts_the_same(name, tmp_path):
    method = trained(name, epochs=1)
    card = {
        "classes": list("0123456789"),
        "backbone": "mlp",
        "head_width": 100,
        "preprocessing": {"shape": (3, 16, 16)},
        "input_size": None,
        "temperature": 1,
        "ignores": [],
        "zoom": 1,
        "first_look": None,
        **dict.fromkeys(("names", "offsets", "training_shares", "expected_shares")),
    }
    save_model(Folder.at(tmp_path), method.model, card | {"frozen": None}, Folder.at(tmp_path))
    images = digits().val.inputs
    torch.testing.assert_close(load_model(tmp_path)(images / 255), method.run.predict(method.model, images))


@every_method
def test_batches_of_two_stay_finite(name):
    assert weights(trained(name, dataset=digits(21, 0.5), batch_size=2, epochs=1)).isfinite().all()


def in_float64(dist):
    # 101 images in batches of 33 or 34, so that the shards are uneven.
    options = {"dist": dist, "dataset": digits(101), "batch_size": 35, "precision": "fp64", "crop": 1}
    options |= {"resized_crop": 0.7, "jitter": 0.1, "accumulate": 2, "clip": 1}
    return [weights(trained(name, params, **options)) for name, params in CASES]


def as_rank(rank, folder):
    torch.set_num_threads(1)
    join_by_file(f"{folder}/group", rank, 2, cuda=False)
    torch.save(in_float64(DistContext.current(torch.device("cpu"))), f"{folder}/{rank}.pt")


@pytest.mark.slow
def test_two_workers_match_one(tmp_path):
    alone = in_float64(DistContext())
    torch.multiprocessing.spawn(as_rank, (tmp_path,), nprocs=2)
    for case, one, *ranks in zip(CASES, alone, *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True):
        assert torch.equal(*ranks), case
        assert (ranks[0] - one).abs().max() < 1e-9, case
