"""Whole searches on a frozen backbone's features."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raydebias import InputError, Output, audit, load_model
from raydebias.config.sections import DataSpec
from raydebias.examine.proxies.ridge import RidgeProxy
from raydebias.images.preparing import prepare
from raydebias.models.frozen import FrozenBackbone
from raydebias.parallel import DistContext
from raydebias.report.summary import Summary
from raydebias.trials.run import run_job
from tests.helpers import (
    ROOT,
    class_folders,
    cli,
    features_dataset,
    outcomes,
    recommendations,
    said,
    save_noise,
    search,
    shapes,
    unseen,
    write_rows,
)

pytestmark = pytest.mark.slow


def tune(data, out, *settings):
    settings = [
        "model.backbone=resnet18.a1_in1k",
        "model.input_size=32",
        "search.final_seeds=1",
        "train.min_steps=5",
        *settings,
    ]
    result = cli(
        "tune", "--space", "own_images", "--data", data, "--out", out, "--trials", 2, *(f"--set={s}" for s in settings)
    )
    assert result.exit_code == 0, result.output
    return Output(out)


def frozen(folder, name, data, reports_of=None, copies="near", **sections):
    return search(
        folder,
        reports_of,
        data={"source": str(data), "copies": copies},
        model={"backbone": name, "pretrained": True, "frozen": True},
        **sections,
    )


@pytest.fixture(scope="module")
def searched(tmp_path_factory, pretrained):
    folder = tmp_path_factory.mktemp("shapes")
    rows = shapes(folder, ratio=0.93, each=250, wrong=8, grain=170)
    return folder, rows, tune(write_rows(folder / "labels.csv", rows), folder / "out")


def test_the_shortcut_is_found_and_beaten(searched):
    folder, _, output = searched
    (verdict,) = json.loads((folder / "out/verdict.json").read_bytes())
    results = {row["model"]: row["test_group_mean_accuracy"] for row in output.results}
    assert verdict["shortcut"] == "found" and verdict["cell"] == "" and "95% interval" in said(verdict["statement"])
    assert results[verdict["model"]] > output.results[0]["test_group_mean_accuracy"] + 0.05
    assert [row["label"] for row in output.results] == ["erm", "heads", "logit_adjust", "meta_mixup", "selecmix"]


def test_scrambled_test_labels_and_bias_labels_change_no_objective_and_no_recommendation(searched):
    folder, rows, honest = searched
    rng = np.random.default_rng(0)
    scrambled = [
        row
        | {"bias": rng.choice(["x", "y"])}
        | ({"label": rng.choice(["bar", "ring"])} if row["split"] == "test" else {})
        for row in rows
    ]
    output = tune(write_rows(folder / "scrambled.csv", scrambled), folder / "scrambled")
    assert outcomes(output) == outcomes(honest) and recommendations(output) == recommendations(honest)
    assert output.results[1]["test_accuracy"] < honest.results[1]["test_accuracy"] - 0.2


def test_the_heads_candidates_are_in_the_table_and_the_best_in_tensorboard(searched):
    folder, _, output = searched
    candidates = [row for row in output.trials if row["state"] == "candidate"]
    chosen = sorted(row["objective"] for row in candidates if row["candidate.chosen"])
    assert len(candidates) > 50 and chosen == sorted(row["objective"] for row in candidates)[-16:]
    boards = (EventAccumulator(str(path)).Reload() for path in folder.glob("out/tensorboard/heads/*candidate*"))
    assert sorted(board.Scalars("objective")[0].value for board in boards) == pytest.approx(chosen)


@pytest.mark.parametrize("label", ["heads", "meta_mixup"])
def test_the_backbone_is_stored_once_and_a_model_works_alone(searched, tmp_path, label):
    folder, _, output = searched
    large = {path.stat().st_ino for path in (folder / "out").rglob("*") if path.stat().st_size > 2**23}
    source = Path(output.path, next(row["model"] for row in output.results if row["label"] == label))
    copy = shutil.copytree(source, tmp_path / "model")
    images = unseen(prepare(DataSpec(source=str(folder / "labels.csv")))).inputs / 255
    with mock.patch("timm.models._builder.load_pretrained", side_effect=AssertionError):
        logits = load_model(copy)(images)
    assert (
        len(large) == 1 and (logits.argmax(dim=1).numpy() == np.load(copy / "tested.npz")["predictions"]).mean() > 0.95
    )
    (copy / "backbone.safetensors").unlink()
    assert torch.equal(load_model(copy)(images), logits)
    card = json.loads((copy / "model.json").read_bytes())
    card["frozen"]["magnitude"] *= 1.01
    (copy / "model.json").write_text(json.dumps(card))
    with pytest.raises(InputError, match="no longer has the weights"):
        load_model(copy)


def test_an_interrupted_trial_resumes_all_its_folds(searched, tiny_vit, tmp_path):
    def interrupted(job):
        for report in run_job(job, DistContext()):
            yield report
            if job.kind == "trial":
                raise KeyboardInterrupt

    settings = {"methods": {"selecmix": {}}, "search": {"trials": 1, "final_seeds": 0}}
    data = searched[0] / "labels.csv"
    with pytest.raises(KeyboardInterrupt):
        frozen(tmp_path / "a", tiny_vit, data, interrupted, **settings)
    resumed, unbroken = (frozen(tmp_path / name, tiny_vit, data, **settings) for name in "ab")
    assert outcomes(resumed) == outcomes(unbroken) and recommendations(resumed)[0][1] == "best-trials/selecmix/trial-0"


def test_a_shortcut_that_no_image_contradicts_leaves_erm_standing(tmp_path, pretrained):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=1, grain=170))
    output = frozen(tmp_path, pretrained, data, methods={"erm": {}, "heads": {}})
    assert recommendations(output) == [("erm", output.results[0]["model"], "found")]  # By its colour alone.
    assert output.study["studies"]["erm"]["findings"]["evidence"] == 0


def test_wrong_labels_alone_are_no_shortcut(tmp_path, pretrained):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=0.5, wrong=15))
    # Drawn shapes repeat, and the search for near copies would leave out some of the 15.
    output = frozen(tmp_path, pretrained, data, methods={"erm": {}, "heads": {}}, copies="exact")
    assert recommendations(output)[0][2] != "found" and output.study["studies"]["erm"]["findings"]["suspects"] >= 10


def test_a_stray_class_does_not_hide_the_shortcut(searched, pretrained, tmp_path):
    folder, rows, _ = searched
    data = write_rows(folder / "stray.csv", [rows[0] | {"label": "odd"}, *rows[1:]])
    assert recommendations(frozen(tmp_path, pretrained, data, methods={"heads": {}}))[0][2] == "found"


def test_only_new_pictures_are_encoded_unless_weights_or_precision_change(tmp_path, pretrained):
    backbone = FrozenBackbone(pretrained, (3, 8, 8), None)

    def count(precision="fp32"):
        assert backbone.facts
        with mock.patch.object(FrozenBackbone, "encode", autospec=True, side_effect=FrozenBackbone.encode) as encode:
            pixels = prepare(DataSpec(source=str(tmp_path)))
            dataset, _ = (features_dataset(pixels, backbone, precision, test=test) for test in (False, True))
        return sum(len(call.args[1]) for call in encode.call_args_list), dataset.train.inputs

    class_folders(tmp_path, first_seed=5000)
    assert count()[0] == 20
    save_noise(tmp_path / "cat/new.png", 6000)
    (tmp_path / "cat/0.png").rename(tmp_path / "dog/was-a-cat.png")
    assert count()[0] == 1
    tested = prepare(DataSpec(source=str(tmp_path))).summary.sizes["test"]  # These stay in fp32.
    assert count("bf16")[0] == 21 - tested and not torch.equal(count("bf16")[1], count()[1])
    backbone = FrozenBackbone(pretrained, (3, 8, 8), None)
    next(backbone.encoder.parameters()).add_(0.1)
    assert count()[0] == 21


@pytest.mark.parametrize(("ratio", "state"), [(1, "found"), (0.93, "found"), (0.5, "cannot tell")])
def test_an_audit_and_a_search_say_the_same(tmp_path, pretrained, ratio, state):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=ratio, each=100, tested=5, grain=170))
    model = {"model.backbone": pretrained, "model.input_size": 32}
    audited = audit(data, overrides=model, out=tmp_path / "audit")
    tune(data, tmp_path / "out", "methods=[erm, heads]")
    (verdict,) = json.loads((tmp_path / "out/verdict.json").read_bytes())
    assert audited["shortcut"] == verdict["shortcut"] == state
    assert verdict["statement"]["data"] == [audited["statement"]["headline"], *audited["statement"]["data"]]
    assert set(audited["statement"]["evidence"]) <= set(verdict["statement"]["evidence"])


def test_the_heads_run_once_whatever_the_seeds(searched, tiny_vit, tmp_path):
    sections = {"methods": {"erm": {}, "heads": {}}, "search": {"trials": 1, "final_seeds": 3}}
    output = frozen(tmp_path, tiny_vit, searched[0] / "labels.csv", **sections)
    assert [row["label"] for row in output.results] == ["erm", "erm", "erm", "heads"]
    assert "over 3 fresh seeds. heads has no seed, and runs once." in Summary(output).caption()


def test_a_format_3_study_goes_on_with_its_own_probes(tmp_path, pretrained):
    stored = shutil.copytree(ROOT / "tests/stored/frozen-3", tmp_path / "study")
    before = Output(stored / "out").results
    with mock.patch.object(RidgeProxy, "fit", side_effect=AssertionError):
        result = cli("tune", "--space", stored / "space.yaml", "--out", stored / "out")
    assert result.exit_code == 0, result.output
    after = Output(stored / "out")
    assert [{key: row[key] for key in before[0]} for row in after.results[: len(before)]] == before
    assert [row["error"] for row in after.results] == [None] * 6
    assert recommendations(after) == [("heads", "models/heads/trial-0-seed-1", "found")]
    assert after.results[-1]["test_hard_images"] == before[0]["test_hard_images"]
    assert "over 2 fresh seeds. Each winner" in Summary(after).caption()  # `heads` ran twice too.
