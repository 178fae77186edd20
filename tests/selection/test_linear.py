"""The batched classifiers against scikit-learn's, and the rules on top of them."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn import functional as F

from raydebias.examine.folds import assign_folds
from raydebias.examine.proxies.ridge import LabelJudge, worst_side_accuracy
from raydebias.maths import linear
from raydebias.training.bank import plain_heads


def blobs(count=400, apart=1.0):
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0, 0, 1, 2]).repeat(count // 4)
    return 5 + torch.randn(count, 8, generator=generator) + apart * torch.eye(3, 8)[labels], labels


@pytest.mark.parametrize("chunk", [70, linear.CHUNK])
def test_ridge_is_scikit_learns(monkeypatch, chunk):
    monkeypatch.setattr(linear, "CHUNK", chunk)
    features, labels = blobs()
    weights = linear.class_weights(labels, torch.arange(400) >= 40, 3)
    (found,) = linear.apply(features, linear.ridge(features, labels, weights, 3, [2.0]))
    centred = features - weights @ features
    standard = centred / (weights @ centred.square()).sqrt()
    expected = Ridge(2.0).fit(standard, torch.eye(3)[labels], weights).predict(standard)
    assert np.allclose(found + 1 / 3, expected, atol=1e-4)


def test_each_head_is_the_logistic_regression_that_it_would_be_alone(monkeypatch):
    features, labels = blobs()
    weights = linear.class_weights(labels, torch.stack([labels >= 0, torch.arange(400) < 300], dim=1), 3)
    offsets = torch.tensor([[[0.0, 0, 0]], [[2.0, 0, 0]]])
    settings = (weights, offsets, torch.zeros(2, 400, dtype=torch.long), torch.tensor([1e-2, 1e-2]))
    heads = linear.logistic_heads(features, labels, *settings)
    scaled = features / (features - features.mean(dim=0)).norm(dim=1).mean()
    for column in range(2):
        expected = (
            LogisticRegression(C=100, max_iter=1000, tol=1e-8)
            .fit(scaled.double(), labels, weights[:, column])
            .predict_proba(scaled)
        )
        for head in range(2):
            found = (linear.apply(features, heads[head, column]) + offsets[head]).softmax(dim=1)
            assert np.allclose(found, expected, atol=0.01)
    monkeypatch.setattr(linear, "LOGIT_VALUES", 1)
    monkeypatch.setattr(linear, "CHUNK", 70)
    assert torch.allclose(linear.logistic_heads(features, labels, *settings), heads, atol=1e-4)


def test_folds_keep_units_together_and_classes_even():
    labels, units = torch.arange(600) % 3, np.r_[np.arange(300) // 6, np.arange(1000, 1300)]
    folds = assign_folds(labels, units, 5, 0)
    assert all(len(folds[units == unit].unique()) == 1 for unit in set(units))
    assert (torch.bincount(folds * 3 + labels) - 40).abs().max() <= 3


@pytest.mark.parametrize("wrong", [0, 20])
def test_wrong_labels_are_suspected_and_right_ones_are_not(wrong):
    features, truth = blobs(apart=5)
    labels = torch.where(torch.arange(400) < wrong, (truth + 1 + torch.arange(400) // 4 % 2) % 3, truth)
    found = LabelJudge.fit(features, labels, torch.arange(400) // 4 % 5, 3)
    doubted = found.suspects
    assert doubted[:wrong].sum() >= 0.9 * wrong and doubted[wrong:].sum() <= 1


def test_the_worse_side_by_hand(monkeypatch):
    monkeypatch.setattr(linear, "FULL_CLASS", 1)
    labels, kept = torch.tensor([0, 0, 0, 0, 1, 1, 1]), torch.tensor([True] * 6 + [False])
    errors = torch.tensor([[1, 0, 0, 0, 1, 0, 1]]).bool()
    # An image of the smaller class counts double, and the suspect not at all.
    assert worst_side_accuracy(torch.tensor([1, 1, 1, 1, 0, 1, 1]).bool(), errors, labels, kept, 2) == pytest.approx(
        1 / 3
    )
    assert worst_side_accuracy(errors[0], errors, labels, kept, 2) == 0


def test_a_head_with_a_start_minimises_its_loss_and_both_penalties(monkeypatch):
    monkeypatch.setattr(linear, "VARIANCE_PENALTY", 0.5)
    features, labels = blobs()
    weights = linear.class_weights(labels, torch.arange(400) < 300, 3)
    start = torch.randn(9, 3, generator=torch.Generator().manual_seed(1)) / 10
    (found,) = plain_heads(features, labels, weights[:, None], 3, 1e-2, start)
    added = (found - start).requires_grad_()
    own = linear.apply(features, added)
    means = torch.stack([own[:300][labels[:300] == label].mean(dim=0) for label in range(3)])
    norm = (features - features.mean(dim=0)).norm(dim=1).mean()
    loss = weights @ F.cross_entropy(own + linear.apply(features, start), labels, reduction="none")
    distance = 1e-2 / 2 * (norm * added[:-1]).square().sum()
    variance = 0.5 / 2 * weights @ (own - means[labels]).square().sum(dim=1)
    assert torch.autograd.grad(loss + distance, added, retain_graph=True)[0].abs().max() > 0.05
    assert torch.autograd.grad(loss + distance + variance, added)[0].abs().max() < 2e-3


def test_a_class_without_target_images_is_still_found_at_their_site():
    features, labels = blobs(apart=3)
    there = torch.arange(400) >= 200
    features = torch.cat([features, 4 * there[:, None]], dim=1)
    target = there & (labels != 2) & (torch.arange(400) < 240)
    weights = linear.site_weights(labels, (~there | target)[:, None], target, 3)
    plain = (torch.zeros(1, 1, 3), torch.zeros(1, 400, dtype=torch.long), torch.tensor([1e-3]))

    def recall(target):
        head = linear.logistic_heads(features, labels, weights, *plain, None, target)[0, 0]
        return (linear.apply(features[there & (labels == 2)], head).argmax(dim=1) == 2).double().mean()

    assert recall(None) < 0.7 and recall(target) > 0.9


def test_fewer_images_than_features_give_the_same_head():
    generator = torch.Generator().manual_seed(0)
    features, labels = torch.randn(30, 50, generator=generator), torch.arange(30) % 3
    few, repeated = (
        plain_heads(features.repeat(times, 1), labels.repeat(times), torch.ones(30 * times, 1) / 30 / times, 3, 1e-2)
        for times in (1, 2)
    )
    torch.testing.assert_close(few, repeated, atol=1e-4, rtol=0)
