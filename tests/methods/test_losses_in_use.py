"""Each method's own loss, against its formula written out another way."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn import functional as F

from raydebias.images.batches import Batch
from raydebias.maths.bilevel import after_inner_step
from raydebias.training.factory import diagnose
from tests.helpers import build, digits, trained


def losses_of(method, batch, seed=0):
    method.run.rng = np.random.default_rng(seed)
    return {update.name: update.loss for update in method.updates(batch)}


def uniform_outputs(method):
    """Every network now gives each class a tenth, so each cross-entropy is log 10."""
    for name, module in method.named_modules():
        if name.endswith("head"):
            torch.nn.init.zeros_(module[-1].weight), torch.nn.init.zeros_(module[-1].bias)
    return method


@pytest.mark.parametrize("reaches", ["backbone", "head"])
def test_the_meta_gradient_matches_finite_differences(reaches):
    params = {"zeta": 10, "inner_lr": 0.5, "mixed_loss_reaches": reaches}
    method = build("meta_mixup", params, precision="fp64")
    batch = next(method.batches())
    parameters = list((method.model if reaches == "backbone" else method.model.head).parameters())
    gradients = torch.autograd.grad(losses_of(method, batch)["loss"], parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        direction, original, values = torch.randn_like(parameter), parameter.data.clone(), []
        for step in (1e-8, -1e-8):
            parameter.data = original + step * direction
            values.append(losses_of(method, batch)["loss"].item())
        parameter.data = original
        assert (gradient * direction).sum().item() == approx((values[0] - values[1]) / 2e-8, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("pairs", ["random", "contradicting"])
def test_mixing_after_the_mlps_first_layer_gives_the_loss_of_the_mixed_images(pairs):
    method = build("meta_mixup", {"pairs": {"kind": pairs}, "inner_lr": 0.5}, precision="fp64")
    batch = next(method.batches())
    assert method.mixes_own_rows
    quick = losses_of(method, batch)["loss"].item()
    method.mixes_own_rows = False
    assert quick == approx(losses_of(method, batch)["loss"].item(), rel=1e-12)


@pytest.mark.parametrize(("backbone", "pixels"), [("mlp", 1), ("convnet", 0)])
def test_an_automatic_shift_is_for_the_mlp_alone(backbone, pixels):
    assert build("erm", backbone=backbone, crop="auto").run.train.crop == pixels


def test_the_inner_step_by_hand():
    head = torch.nn.Linear(1, 1, bias=False).double()
    head.weight.data.fill_(3)
    # θ* = θ − 0.1·2θ, so the output at 5 is 4θ. A first-order step would give a slope of 5.
    output = after_inner_step(
        head, head.weight.square().sum(), torch.tensor([0.1]).double(), torch.tensor([[5.0]]).double()
    )
    assert (output.item(), torch.autograd.grad(output, head.weight)[0].item()) == approx((12, 4))


def test_with_the_papers_setting_the_backbone_learns_from_the_weighted_loss_alone():
    gradients = []
    for zeta in (0, 10):
        method = build("meta_mixup", {"zeta": zeta, "mixed_loss_reaches": "head"}, precision="fp64")
        loss = losses_of(method, next(method.batches()))["loss"]
        gradients.append(torch.autograd.grad(loss, list(method.model.encoder.parameters())))
    torch.testing.assert_close(*gradients)


def test_gamma_weights_the_unbiased_half():
    method = build("meta_mixup", {"zeta": 0, "gamma": 0.75})
    batch = next(method.batches())
    assert method.in_unbiased[batch.rows].tolist() == [False] * 64 + [True] * 64
    each = F.cross_entropy(method.model(batch.inputs), batch.labels, reduction="none")
    assert losses_of(method, batch)["loss"].item() == approx((0.25 * each[:64].mean() + 0.75 * each[64:].mean()).item())


@pytest.mark.parametrize("split", ["proxy", "accuracy", "confidence"])
def test_a_first_stage_that_fits_everything_still_gives_a_split(split):
    method = build("meta_mixup", {"split": {"kind": split}, "gamma": 0.99}, dataset=digits(300, 1.0))
    assert 0 < method.in_unbiased.sum() < 300


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("erm", {}, {"loss": 1}),
        ("mixup", {}, {"loss": 1}),
        ("cvar_dro", {}, {"loss": 1}),
        ("meta_mixup", {"zeta": 2, "inner_lr": 0}, {"loss": 3}),
        ("lff", {"gce_q": 1}, {"biased_loss": 0.1, "loss": 0.5}),
        ("lff_selecmix", {"gce_q": 1}, {"biased_loss": 0.1, "loss": 0.5 + 0.1}),
        ("dfa", {"gce_q": 1}, {"loss": 0.5 + 10 * 0.1}),
        ("dfa", {"gce_q": 1, "swap_after": 0, "swap_weight": 2}, {"loss": 3 * (0.5 + 10 * 0.1)}),
    ],
)
def test_losses_of_an_undecided_network_in_units_of_log_ten(name, params, expected):
    method = uniform_outputs(build(name, params))
    found = losses_of(method, next(method.batches()))
    assert {key: loss.item() / np.log(10) for key, loss in found.items()} == approx(expected, rel=1e-5)


def test_logit_adjust_adds_the_prior_in_training_only():
    method = uniform_outputs(build("logit_adjust", {"eta": 1, "smoothing": 1}))
    labels, guesses = method.run.labels, method.run.proxy_predictions
    prior = (((guesses == guesses[0]) & (labels == labels[0])).sum() + 1) / ((guesses == guesses[0]).sum() + 10)
    drawn = method.draw()
    first = {name: each[drawn["rows"] == 0] for name, each in drawn.items()}
    assert losses_of(method, next(method.run.drawn_batches(first)))["loss"].item() == approx(-prior.log().item())
    assert not method.run.predict(method.model).any()


def test_logit_adjusts_prior_describes_the_batches_that_it_draws():
    method = build("logit_adjust", {"eta": 1, "smoothing": 1e-9, "hard_share": 0.6})
    rows = torch.cat([batch.rows for _ in range(40) for batch in method.batches()])
    guesses = method.run.proxy_predictions[rows]
    assert (guesses != method.run.labels[rows]).float().mean().item() == approx(0.6, abs=0.02)
    assert method.offsets.exp().diagonal()[guesses].mean().item() == approx(0.4, abs=0.02)
    assert build("logit_adjust", {"hard_share": 0.1}).boost == 1  # A fifth of these images are hard already.


def test_lff_keeps_a_moving_average_of_each_images_loss():
    difficulty = build("lff").difficulty
    batch = Batch(torch.tensor([0]), None, torch.tensor([0]))
    for loss in (1.0, 2.0):
        logits = torch.tensor([[np.exp(-loss), 1 - np.exp(-loss)]]).log().float()
        difficulty.weights(batch, logits, logits)
    assert difficulty.averages[:, 0].tolist() == approx([0.7 * 1 + 0.3 * 2] * 2)


@pytest.mark.parametrize("negatives", [0, 1])
def test_selecmix_takes_the_label_of_a_contradicting_partner(negatives):
    params = {"auxiliary": {"kind": "bias_labels"}, "negatives": negatives, "pool": 1000}
    method = build("selecmix", params, dataset=digits(1000))
    batch = next(method.batches())
    partners = batch.drawn["partner_rows"]
    assert ((method.run.labels[partners] != batch.labels) == bool(negatives)).all()
    assert ((method.run.bias[partners] == method.run.bias[batch.rows]) == bool(negatives)).all()
    weight = batch.drawn["weight"].view(-1, 1, 1, 1)
    assert 0.4 < weight.max() < 0.5
    inputs, labels = method.mixer.mixed(batch)
    torch.testing.assert_close(inputs, weight * batch.inputs + (1 - weight) * method.run.inputs(partners))
    assert torch.equal(labels, method.run.labels[partners])


def test_jtt_draws_errors_more_often_and_copes_with_none():
    method = build("jtt", {"upweight": 9}, dataset=digits(2000))
    method.errors = torch.arange(2000) < 200
    drawn = torch.cat([batch.rows for batch in method.batches()])
    assert (drawn < 200).float().mean().item() == approx(0.5, abs=0.04)
    method.errors[:] = False
    assert (torch.cat([batch.rows for batch in method.batches()]) < 200).float().mean().item() == approx(0.1, abs=0.03)


def test_group_dro_balances_its_batches():
    method = trained("group_dro", dataset=digits(2000), epochs=1)
    aligned = torch.cat([batch.bias == batch.labels for batch in method.batches()])
    assert aligned.float().mean().item() == approx(0.1, abs=0.03)
    assert method.log_weights.exp().sum().item() == approx(1)


def test_diagnostics_compare_with_the_true_bias():
    dataset = digits(1000)
    oracle = diagnose(build("meta_mixup", {"split": {"kind": "oracle"}}, dataset=dataset), dataset.train, dataset)
    assert oracle == {f"with_bias_labels/split_{name}": 1 for name in ("precision", "recall", "f1")}
    curves = diagnose(trained("selecmix", {"auxiliary": {"kind": "joint"}}, dataset=dataset), dataset.train, dataset)
    similarity = {name.partition("similarity_")[2]: value for name, value in curves.items()}
    assert similarity["positives"] > similarity["contradicting_positives"]
    assert similarity["negatives"] < similarity["contradicting_negatives"]


@pytest.mark.parametrize("name", ["selecmix", "lff_selecmix"])
def test_the_default_pool_shrinks_as_the_proxy_finds_more_hard_images(name):
    pools = [
        build(name, {"auxiliary": {"kind": "proxy"}}, dataset=digits(2000, ratio)).mixer.pool for ratio in (0.95, 0.99)
    ]
    assert pools == pytest.approx([200, 1000], rel=0.1)


def test_an_automatic_pool_trains_as_its_size_does():
    dataset = digits(500, 0.9)
    size = round(10 * 500 / int((dataset.train.bias != dataset.train.labels).sum()))
    auto, same, other = (
        trained("selecmix", {"pool": pool}, dataset=dataset, epochs=1).model.head[0].weight
        for pool in ("auto", size, 2 * size)
    )
    assert torch.equal(auto, same) and not torch.equal(auto, other)
