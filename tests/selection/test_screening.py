from dataclasses import replace
from unittest import mock

import pytest
import torch

from raydebias.config.sections import ModelSpec
from raydebias.examine.proxies.gce import FoldTrainer, GceProxy
from raydebias.maths.evidence import margins, mislabelled_below
from raydebias.methods.erm import Erm
from raydebias.methods.lff import Lff
from raydebias.methods.optimizer import Optimizer
from raydebias.parallel import DistContext
from raydebias.selection.validation import Validation
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch
from tests.helpers import digits, findings_of, proxy_inputs

pytestmark = pytest.mark.slow


def test_the_cut_by_hand():
    assert margins(torch.tensor([[1.0, 4.0, 2.0]]), torch.tensor([2]), torch.tensor([1])).tolist() == [-2]
    relabelled = torch.tensor([-4.0, -3.0, -2.0, -1.0, 0.0])
    assert mislabelled_below(torch.tensor([-3.5, -2.5, -1.5, -0.5, 1.0, 2.0]), relabelled) == 1
    assert mislabelled_below(torch.tensor([-0.5, 1.0, 2.0]), relabelled) == -torch.inf
    assert mislabelled_below(torch.tensor([]), relabelled) == -torch.inf


def test_screening_keeps_conflicts_and_drops_wrong_labels():
    clean, noisy = digits(10_000, 0.97), digits(10_000, 0.97, 0.1)
    proxy = GceProxy.fit(proxy_inputs(noisy, screen_labels=True))
    conflicts = proxy.findings.conflicts(noisy.whole.labels).tensor_split([len(noisy.train)])
    for name, found in zip(("train", "val"), conflicts, strict=True):
        split, truth = getattr(noisy, name), getattr(clean, name).labels
        wrong = split.labels != truth
        assert found[wrong & (split.bias == truth)].float().mean() < 0.1
        assert found[~wrong & (split.bias != truth)].float().mean() > 0.5


@pytest.mark.parametrize("images", [400, 5000])
def test_a_judges_schedule_spans_its_own_steps(images):
    trainer = replace(FoldTrainer.of(proxy_inputs(digits(images), epochs=2)), schedule="cosine")
    network = trainer.network(0, torch.arange(images // 2))
    with mock.patch.object(Optimizer, "step", autospec=True, side_effect=Optimizer.step) as step:
        for epoch in range(2):
            train_epoch(network, epoch, 0)
    factors = [call.args[1] for call in step.call_args_list]
    assert factors == sorted(set(factors), reverse=True) and 0 < factors[-1] < 1e-3


@pytest.mark.parametrize(("final", "sizes"), [(False, [450]), (True, [450, 600])])
def test_one_fold_scores_a_run_and_a_final_run_refits_on_all(final, sizes):
    inputs = proxy_inputs(digits(), epochs=1, scored_on="one_fold", cv_folds=4, screen_labels=False)
    proxy = GceProxy.fit(inputs)
    pooled = MethodFactory(digits(), ModelSpec(backbone="mlp"), DistContext(), pooled=True)
    runs = [Validation(pooled, proxy, inputs.spec, final, seed) for seed in range(4)]
    assert torch.stack([run.rows for run in runs]).sum(dim=0).eq(1).all()
    sets = [factory.train for factory, _ in runs[1].training_sets(Erm)]
    assert [*map(len, sets)] == pytest.approx(sizes, abs=10) and not runs[1].rows[sets[0].positions].any()


def test_suspects_are_hidden_from_a_method_that_finds_conflicts_itself():
    dataset = digits()
    spec = proxy_inputs(dataset, scored_on="val").spec
    labels = dataset.whole.labels
    proxy = GceProxy(findings_of(labels[None], labels, suspects=torch.arange(600) < 20), {})
    run = Validation(MethodFactory(dataset, ModelSpec(backbone="mlp"), DistContext(), pooled=True), proxy, spec)
    assert [run.training_sets(method)[0][0].train.positions.tolist() for method in (Erm, Lff)] == [
        [*range(300)],
        [*range(20, 300)],
    ]
