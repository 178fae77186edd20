"""Trials that train together get what each would get alone."""

from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raydebias import load_model
from raydebias.learners import stacked
from raydebias.learners.base import Round
from tests.helpers import in_process, outcomes, search, shapes, write_rows

pytestmark = pytest.mark.slow
EXACT = {"precision": "fp64", "epochs": 2, "min_steps": 8, "weight_decay": {"low": 1e-2, "high": 1, "log": True}}
MIXING = {"choices": [{"kind": "uniform", "upper": {"low": 0.2, "high": 1}}, {"kind": "beta", "alpha": 0.5}]}
METHODS = {
    "erm": {"train": {"crop": 1, "flip": True, "average": 0.5, "accumulate": 2, "warmup": 0.2}},
    "logit_adjust": {"eta": {"low": 0.5, "high": 2}, "hard_share": {"choices": [0, 0.4]}, "train": {"crop": 1}},
    "meta_mixup": {
        "gamma": {"low": 0.5, "high": 0.99},
        "zeta": {"choices": [0, {"low": 0.1, "high": 10}]},
        "inner_lr": {"low": 0.01, "high": 0.1},
        "mixing": MIXING,
        "pairs": {"choices": [{"kind": "random"}, {"kind": "contradicting", "q": {"low": 0, "high": 1}}]},
        "train": {"crop": 1},
    },
    "selecmix": {"q": {"low": 0, "high": 1}, "pool": {"low": 20, "high": 200}, "mixing": MIXING, "train": {"crop": 1}},
}


def both_ways(folder, **sections):
    """Random search proposes the same trials however they are batched."""
    common = {"trials": 6, "sampler": "random", "grace": 1, "final_seeds": 0}
    return [search(folder / str(size), search=common | {"batch": size}, **sections) for size in (1, 6)]


def assert_alike(alone, together):
    assert outcomes(together) == outcomes(alone) and {row["state"] for row in alone.trials} == {"complete"}
    kept = [sorted(Path(output.path).glob("best-trials/*/*")) for output in (alone, together)]
    assert [path.name for path in kept[0]] == [path.name for path in kept[1]] and len(kept[0]) in (3, 4)
    for one, other in zip(*kept, strict=True):
        models = load_model(one), load_model(other)
        torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-5, rtol=1e-4)
        assert models[0].temperature == pytest.approx(models[1].temperature, rel=1e-3)


def curves(output, trial):
    events = EventAccumulator(str(next(Path(output.path).glob(f"tensorboard/*/trial-{trial}")))).Reload()
    scalars = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    del scalars["run/seconds"]
    return scalars, events.Tags()["images"]


@pytest.mark.parametrize("name", METHODS)
def test_on_the_mlp_each_trial_gets_the_model_and_the_curves_that_it_gets_alone(tmp_path, name):
    alone, together = both_ways(tmp_path, methods={name: METHODS[name]}, train=EXACT)
    assert_alike(alone, together)
    for trial in range(6):
        (scalars, pictures), (other_scalars, other_pictures) = curves(alone, trial), curves(together, trial)
        assert pictures == other_pictures and scalars.keys() == other_scalars.keys()
        assert all(other_scalars[tag] == pytest.approx(values, rel=1e-5) for tag, values in scalars.items())


@pytest.mark.parametrize(
    ("name", "width"), [("logit_adjust", 0), ("meta_mixup", 0), ("selecmix", 0), ("meta_mixup", 40)]
)
def test_on_frozen_features_too_with_folds_and_a_probe_for_each(tmp_path, tiny_vit, name, width):
    rows = shapes(tmp_path, ratio=0.8, each=60, tested=5, grain=60)
    method = {key: value for key, value in METHODS[name].items() if key != "train"}
    with mock.patch("raydebias.store.findings.FindingsSummary.guiding", [0, 1, 2]):
        alone, together = both_ways(
            tmp_path,
            data={"source": str(write_rows(tmp_path / "labels.csv", rows))},
            model={"backbone": tiny_vit, "pretrained": True, "frozen": True, "head_width": width},
            proxy={"cv_folds": 2},
            methods={name: method},
            train=EXACT | {"probe": {"choices": [1, 2, 3]}},
        )
    assert_alike(alone, together)


def test_a_nan_fails_its_trial_alone(tmp_path):
    rates = {"choices": [1e-3, 3e-3, 1e300]}
    alone, together = both_ways(tmp_path, train=EXACT | {"lr": rates})
    assert outcomes(together) == outcomes(alone)
    assert {(row["state"], row["train.lr"] > 1) for row in together.trials} == {("complete", False), ("failed", True)}
    assert all("Try a lower train.lr" in row["error"] for row in together.trials if row["error"])


PRUNING = {"search": {"trials": 16, "batch": 8, "grace": 0.25}, "train": {"epochs": 4, "precision": "fp32"}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    rounds = []

    def recording(job):
        for report in in_process(job):
            if isinstance(report, Round) and len(job.trials) > 1:
                rounds.append(report)
            yield report

    return search(tmp_path_factory.mktemp("unbroken"), recording, **PRUNING), rounds


def test_a_pruned_trial_leaves_the_batch_and_the_others_go_on_unchanged(unbroken, tmp_path):
    output, rounds = unbroken
    states = Counter(row["state"] for row in output.trials)
    assert states["pruned"] >= 8 and states["complete"] >= 2 and len(rounds[0].results) == 8
    assert rounds[1].results.keys() == rounds[0].results.keys() - rounds[0].pruned
    unpruned = search(tmp_path, **PRUNING | {"search": PRUNING["search"] | {"grace": 1}})
    for row, other in zip(output.trials[:8], unpruned.trials, strict=False):
        assert row["state"] == "pruned" or row["objective"] == pytest.approx(other["objective"], abs=0.01)


@pytest.mark.parametrize("seconds", [0, 1000], ids=["from its checkpoint", "from its start"])
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_an_interrupted_batch_resumes_to_the_same_end(unbroken, tmp_path, seconds, stop):
    seen = []

    def interrupted(job):
        for report in in_process(job):
            yield report
            seen.extend([report] if isinstance(report, Round) and len(job.trials) > 1 else [])
            if len(seen) == stop:
                raise KeyboardInterrupt

    with mock.patch.object(stacked, "CHECKPOINT_SECONDS", seconds):
        with pytest.raises(KeyboardInterrupt):
            search(tmp_path, interrupted, **PRUNING)
        assert bool(list(tmp_path.glob("out/checkpoints/*/trials-*/*"))) == (not seconds)
        resumed = search(tmp_path, **PRUNING)
    assert outcomes(resumed) == outcomes(unbroken[0]) and resumed.results == unbroken[0].results
    files = [
        {
            path.relative_to(each.path): path.read_bytes()
            for path in Path(each.path).glob("best-trials/*/*/*.safetensors")
        }
        for each in (resumed, unbroken[0])
    ]
    assert files[0] == files[1] and not list(tmp_path.glob("out/checkpoints/*/*"))


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"backbone": "convnet"}},
        {"train": {"optimizer": "sgd"}},
        {"train": {"clip": 1}},
        {"methods": {"selecmix": {"auxiliary": "joint"}}},
        {"methods": {"jtt": {}}},
    ],
    ids=str,
)
def test_what_cannot_be_stacked_goes_one_at_a_time(tmp_path, sections):
    kinds = set()

    def recording(job):
        kinds.add((job.kind, len(job.trials)))
        return in_process(job)

    train = {"epochs": 1} | sections.get("train", {})
    search(tmp_path, recording, **sections | {"train": train, "search": {"trials": 2, "batch": 2, "final_seeds": 0}})
    assert kinds == {("proxy", 1), ("trial", 1)}
