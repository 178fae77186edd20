import pytest
import torch

from raydebias.models.nuisances.camera import STRENGTH, invariant_map, through_cameras


def test_an_edit_depends_on_its_own_seed_alone():
    images = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).expand(3, -1, -1, -1)
    state = torch.get_rng_state()
    edited = through_cameras(images, [5, 6, 2**63])
    assert torch.equal(edited[1:2], through_cameras(images[:1], [6]))
    assert not torch.equal(edited[0], edited[1])
    assert torch.equal(state, torch.get_rng_state())
    assert 0 <= edited.min() <= edited.max() <= 1


def test_cameras_vary_exposure_cast_noise_and_blur_and_move_nothing():
    image = torch.full((3, 168, 168), 0.2)
    image[:, :, 84:] = 0.5
    edited = through_cameras(image.expand(40, -1, -1, -1), range(40))
    light = edited[..., 100:].mean(dim=(2, 3))
    assert light.mean(dim=1).min() < 0.4 < 0.6 < light.mean(dim=1).max()
    assert (light[:, 0] / light[:, 2]).min() < 0.85 < 1.15 < (light[:, 0] / light[:, 2]).max()
    noisy = edited[:, 0, :, 100:].std(dim=(1, 2)) > 1e-3
    profiles = edited.mean(dim=(1, 2))
    blurred = (profiles[:, 84] - profiles[:, 83]) < 0.9 * (profiles[:, 100] - profiles[:, 60])
    assert len(set(zip(noisy.tolist(), blurred.tolist(), strict=True))) == 4
    assert (profiles.diff(dim=1).argmax(dim=1) == 83).all()


def pairs():
    """The first feature is a noisy cue. The second is a clean one, which the camera moves."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.arange(400).double() % 2 * 2 - 1
    features = torch.randn(400, 6, generator=generator).double() * torch.tensor([0.5, 0.05, 1, 1, 1, 1])
    features[:, :2] += signs[:, None]
    changes = torch.randn(400, 6, generator=generator) * torch.tensor([0.05, 2, 0.05, 0.05, 0.05, 0.05])
    return features, features + changes, signs


def test_a_penalised_head_after_the_map_is_one_with_a_penalty_on_the_pairs():
    features, edited, signs = pairs()
    matrix = invariant_map(features, edited)
    identity = torch.eye(6).double()

    def ridge(inputs, penalty):
        return torch.linalg.solve(inputs.T @ inputs / 400 + penalty, inputs.T @ signs / 400)

    changes = edited - features
    on_pairs = identity + STRENGTH / features.var(dim=0, correction=0).mean() * changes.T @ changes / 400
    squared_scale = (matrix @ on_pairs @ matrix)[0, 0]
    mapped = matrix @ ridge(features @ matrix, 0.1 * identity)
    assert torch.allclose(mapped, ridge(features, 0.1 / squared_scale * on_pairs))
    assert ridge(features, 0.1 * identity).abs().argmax() == 1
    assert mapped[0] > 5 * mapped[1]


def test_the_map_keeps_the_spread_and_is_the_identity_where_nothing_changes():
    features, edited, _ = pairs()
    centred = features - features.mean(dim=0)
    spread = (centred @ invariant_map(features, edited)).norm(dim=1).mean()
    assert spread == pytest.approx(centred.norm(dim=1).mean())
    assert torch.allclose(invariant_map(features, features), torch.eye(6).double())
    assert torch.equal(invariant_map(features[:1], edited[:1]), torch.eye(6).double())
