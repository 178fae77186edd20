"""Each loss against a case that can be worked on paper."""

from math import e, exp, log

import pytest
import torch
from pytest import approx

from raydebias.maths import dependence, losses, weighting
from raydebias.maths.evidence import balanced_accuracy, error_odds, shortcut_evidence
from raydebias.maths.pairing import contradicting_partners, mix, pool_for


def t(*values):
    return torch.tensor(values, dtype=torch.float64)


def n(*values):
    return torch.tensor(values)


def test_gce_scales_the_loss_and_its_gradient_by_a_detached_factor():
    logits = t([0.25, 0.75]).log().requires_grad_()
    loss = losses.generalized_cross_entropy(logits, n(0), q=0.5)
    loss.backward()
    assert loss.item() == approx(0.5 * log(4))
    assert logits.grad[0].tolist() == approx([0.5 * -0.75, 0.5 * 0.75])


def test_mixed_cross_entropy_weights_the_first_label():
    loss = losses.mixed_cross_entropy(t([0.25, 0.75]).log(), n(0), n(1), t(0.2))
    assert loss.item() == approx(0.2 * log(4) + 0.8 * log(4 / 3))


@pytest.mark.parametrize("q", [0, 0.7])
def test_gsc_by_hand(q):
    # The first two are each other's only positive, and the third has none.
    vectors = t([1, 0], [0, 1], [-1, 0])
    first, second = 1 / (1 + exp(-2)), 0.5
    expected = -(first**q * log(first) + second**q * log(second)) / 3
    assert losses.generalized_contrastive(vectors, n(0, 0, 1), 0.5, q).item() == approx(expected)


@pytest.mark.parametrize("labels", [(0, 0, 0), (0, 1, 2), (0,)])
def test_gsc_is_finite_on_any_batch(labels):
    vectors = torch.eye(3)[: len(labels)].requires_grad_()
    loss = losses.generalized_contrastive(vectors, n(*labels), 0.001, 0.7)
    loss.backward()
    assert loss.isfinite() and vectors.grad.isfinite().all()


def test_partners_by_hand():
    angles, labels = t(0, 40, 170, 10, 120).deg2rad(), n(0, 0, 0, 1, 1)
    vectors = torch.stack([angles.cos(), angles.sin()], dim=1)
    pools, labels = vectors.expand(2, -1, -1), labels.expand(2, -1)
    partners, _ = contradicting_partners(pools, labels, pools, labels, 2, torch.tensor([True, False]))
    assert partners.tolist() == [[2, 2, 0, 4, 3], [3, 3, 4, 0, 2]]


def test_a_batch_of_one_class_has_no_negatives():
    pool, labels = torch.eye(2)[None], n(0, 0)[None]
    assert not contradicting_partners(pool, labels, pool, labels, 2, torch.tensor([False]))[1].any()


def test_mix_weights_the_first_image():
    assert mix(t([10], [10]), t([0], [20]), t(0.3, 1)).flatten().tolist() == approx([3, 10])


def test_cvar_counts_the_last_loss_in_part():
    assert losses.mean_of_worst(t(1, 4, 2, 3), 0.5).item() == approx(3.5)
    assert losses.mean_of_worst(t(1, 4, 2, 3), 0.375).item() == approx((4 + 0.5 * 3) / 1.5)


def test_group_dro_by_hand():
    loss, log_weights = losses.group_robust(t(1, 3, 1), n(0, 0, 1), t(0, 0, 0), step_size=1)
    total = e**2 + e + 1
    assert log_weights.exp().tolist() == approx([e**2 / total, e / total, 1 / total])
    assert loss.item() == approx((2 * e**2 + e) / total)


def test_the_prior_is_counted_for_each_prediction():
    prior = weighting.log_class_given(n(0, 0, 0, 1), n(0, 0, 1, 1), classes=2, smoothing=1)
    assert prior.exp().flatten().tolist() == approx([3 / 5, 2 / 5, 1 / 3, 2 / 3])


def test_relative_difficulty_scales_by_each_classs_maximum():
    losses, labels = t([1, 4, 9], [2, 1, 5]), n(0, 0, 1)
    weights = weighting.relative_difficulty(losses, labels, weighting.class_maxima(losses, labels, t([0, 0], [0, 0])))
    assert weights.tolist() == approx([0.25 / 1.25, 1 / 1.5, 0.5])


def test_repair_objective_by_hand():
    mass = t([3, 1], [1, 3])
    loss, shown = weighting.repair_objective(mass, mass.log())
    expected = -(0.75 * log(0.75) + 0.25 * log(0.25))
    assert (loss.item(), shown.item()) == approx((expected, 1 - expected / log(2)))


def test_repair_weights_up_the_rare_groups():
    labels = n(*[0] * 10, *[1] * 10)
    weights = weighting.repair_weights(labels, n(*[0] * 9, 1, *[1] * 9, 0), steps=40, lr=0.1)
    assert weights[9] > 4 * weights[0]


def test_hsic_by_hand():
    # Two far-apart pairs: each kernel is 1 within a pair and 0 otherwise.
    paired, crossed = t([0], [0], [50], [50]), t([0], [50], [0], [50])
    assert dependence.hsic(paired, paired, 1).item() == approx((4 + 16 / 6 - 4) / 4)
    assert dependence.hsic(paired, crossed, 1).item() == approx((0 + 16 / 6 - 4) / 4)


def test_end_terms_by_hand():
    together, apart = dependence.entanglement_terms(t([1, 0], [0.6, 0.8], [0, 1]), n(0, 1, 0), n(0, 0, 1))
    assert (together.item(), apart.item()) == approx((0.6, 0.5))


def test_co_occurrence_by_hand():
    image = t(0, 1, 0.5).view(1, 1, 1, 3).expand(1, 3, 1, 3)
    assert dependence.co_occurrence(image, 2)[0].tolist() == approx([0, 0.5, 0.25, 0.25])


def test_residual_removes_the_fitted_part():
    assert dependence.residual(t([1], [3]), t([1], [1]), 1e-12).flatten().tolist() == approx([-1, 1])
    assert dependence.residual(t([1], [3]), t([1], [1]), 2).flatten().tolist() == approx([0, 2])


def test_balanced_accuracy_gives_the_hard_images_their_weight_and_a_constant_guess_nothing():
    labels = torch.arange(40) % 4
    hard = torch.arange(40) < 4
    assert balanced_accuracy(~hard, labels, hard, 0.7, 4) == approx(0.3)
    assert balanced_accuracy(labels == 0, labels, hard & (labels == 0), 0.7, 4) == approx(0.25)


def test_only_errors_far_from_the_boundary_are_evidence_of_a_shortcut():
    generator = torch.Generator().manual_seed(0)
    chance = (3 + 2 * torch.randn(5000, generator=generator)).sigmoid()
    probabilities, draws = torch.stack([1 - chance, chance], dim=1), torch.rand(5000, generator=generator)
    assert shortcut_evidence(error_odds(probabilities, (draws < chance).long())) == 0
    assert shortcut_evidence(error_odds(probabilities, ((chance > 0.5) ^ (draws < 0.05)).long())) == 1
    assert error_odds(probabilities, (chance > 0.5).long()) == 0


@pytest.mark.parametrize(("conflicts", "classes", "pool"), [(10, 10, 1000), (50, 10, 200), (50, 2, 40), (0, 10, 4096)])
def test_an_automatic_pool_holds_a_conflict_for_each_class(conflicts, classes, pool):
    assert pool_for(torch.arange(1000) < conflicts, classes) == pool
