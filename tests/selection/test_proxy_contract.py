"""What every kind of proxy must do."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

import raydebias
from raydebias.config.sections import DataSpec, ResolvedModel
from raydebias.examine.proxies.gce import GceProxy
from raydebias.examine.proxies.registry import PROXIES, fit_proxy, load_proxy, save_proxy
from raydebias.images.dataset import Split
from raydebias.images.preparing import prepare
from raydebias.models.frozen import FrozenBackbone
from raydebias.selection.validation import Validation
from raydebias.store.folder import Folder
from tests.helpers import features_dataset, findings_of, pixels_dataset, proxy_inputs, search, shapes, write_rows
from tests.toys import NearestColour

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def with_toy():
    with mock.patch.dict(PROXIES, toy=NearestColour):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    rows = shapes(folder, ratio=0.85, each=100, tested=10, grain=170)
    unmarked = [row | {"bias": "other"} for row in rows]
    return write_rows(folder / "labels.csv", rows), write_rows(folder / "unmarked.csv", unmarked)


def dataset_for(kind, source, backbone, test=False):
    data = prepare(DataSpec(source=str(source)))
    dataset = pixels_dataset(data, test)
    if not PROXIES[kind].reads_features:
        return dataset
    return replace(
        dataset, features=features_dataset(data, FrozenBackbone(backbone, (3, 32, 32), None), test=test).arrays
    )


def inputs_for(kind, source, backbone):
    inputs = proxy_inputs(dataset_for(kind, source, backbone), kind=kind, scored_on="all_folds")
    if not PROXIES[kind].reads_features:
        return inputs
    return replace(inputs, model=ResolvedModel(backbone=backbone, pretrained=True))


@pytest.fixture(scope="module", params=[*PROXIES, "toy"])
def fitted(request, data, pretrained, with_toy):
    inputs = inputs_for(request.param, data[0], pretrained)
    return inputs, fit_proxy(inputs, [])


def test_its_findings_cover_every_image_and_agree_with_their_summary(fitted):
    inputs, proxy = fitted
    findings, summary = proxy.findings, proxy.findings.summary
    labels = inputs.dataset.whole.labels
    conflicts = findings.conflicts(labels).tensor_split([len(inputs.dataset.train)])
    assert findings.predictions.shape == findings.margins.shape == (len(summary.probes), summary.images)
    assert findings.folds.shape == findings.suspects.shape == findings.second_opinions.shape == labels.shape
    assert [int(part.sum()) for part in conflicts] == [summary.train_conflicts, summary.val_conflicts]
    assert findings.margins.min() >= 0
    assert findings.folds.unique().tolist() == list(range(5))


def test_most_of_its_conflicts_are_true_ones(fitted):
    inputs, proxy = fitted
    pooled = inputs.dataset.whole
    true_conflicts = inputs.dataset.true_conflicts(pooled.labels, pooled.bias)
    assert true_conflicts[proxy.findings.conflicts(pooled.labels)].float().mean() > 0.7


def test_it_reads_no_bias_labels_and_repeats_itself(fitted, data, pretrained):
    inputs, proxy = fitted
    again = fit_proxy(inputs_for(inputs.spec.kind, data[1], pretrained), [])
    assert again.findings.summary == proxy.findings.summary
    torch.testing.assert_close(again.findings.tensors(), proxy.findings.tensors(), rtol=0, atol=0)


def test_it_is_the_same_once_stored(fitted, tmp_path, data, pretrained):
    inputs, proxy = fitted
    test = dataset_for(inputs.spec.kind, data[0], pretrained, test=True)
    save_proxy(Folder.at(tmp_path), proxy, inputs)
    loaded = load_proxy(Folder.at(tmp_path), inputs.spec.kind, CPU)
    assert loaded.findings.summary == proxy.findings.summary
    torch.testing.assert_close(loaded.findings.tensors(), proxy.findings.tensors(), rtol=0, atol=0)
    assert torch.equal(loaded.predict_test(inputs, test), proxy.predict_test(inputs, test))
    assert [len(part) for part in loaded.doubt_test(inputs, test)] == [20, 20]


def test_its_blind_score_runs_from_0_to_1(fitted):
    inputs, proxy = fitted
    labels = inputs.dataset.whole.labels
    every = torch.ones_like(labels, dtype=torch.bool)
    assert [proxy.blind_score(correct, labels, every, 2) for correct in (~every, every)] == pytest.approx([0, 1])


def test_a_new_kind_serves_a_search_and_an_audit(data, tmp_path):
    source = {"source": str(data[0])}
    output = search(
        tmp_path, data=source, model={"backbone": "mlp"}, proxy={"kind": "toy", "epochs": 3, "screen_labels": "auto"}
    )
    assert output.study["studies"]["erm"]["findings"]["probes"] == [{"name": "the nearest colour"}]
    assert output.results[0]["test_hard_images"] == 10
    settings = {"model.backbone": "mlp", "proxy.kind": "toy"}
    audited = raydebias.audit(data[0], overrides=settings, out=tmp_path / "audit")
    assert audited["shortcut"] == "found"
    assert json.dumps("The nearest colour") in (tmp_path / "audit/audit.html").read_text(encoding="utf-8")


def test_an_unknown_kind_is_refused_with_the_nearest(tmp_path):
    with pytest.raises(raydebias.InputError, match=r"proxy\.kind: unknown kind 'rigde'.*ridge"):
        search(tmp_path, proxy={"kind": "rigde"})


@pytest.mark.parametrize(
    ("objective", "evidence", "expected"),
    [
        ("blind", 1, 2 / 6 + 1 / 6),  # The one conflict takes half of its class's four sixths.
        ("blind", 0, 4 / 6),
        ("accuracy", 1, 4 / 6),
        ("group_mean", 1, (1 + 0 + 0.5) / 3),
        ("worst_group", 1, 0),
    ],
)
def test_each_objective_by_hand(objective, evidence, expected):
    split = Split(torch.zeros(6, 1), torch.tensor([0, 0, 0, 0, 1, 1]), torch.tensor([0, 0, 0, 1, 1, 1]))
    proxy = GceProxy(findings_of(split.bias[None], split.labels, evidence=evidence), {})
    validation = Validation(mock.Mock(train=split), proxy, proxy_inputs(None, scored_on="all_folds").spec)
    assert validation.score(torch.eye(2)[[0, 0, 0, 1, 1, 0]], objective) == pytest.approx(expected)
