"""What each corruption does to pictures on which it shows."""

import numpy as np
import pytest
import torch

from raydebias.images.generated.cifar import SETS, corrupt

CORRUPTIONS = SETS[1] | SETS[2]
TEXTURE = torch.rand(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def after(name, images):
    pixels = (torch.as_tensor(images).expand(16, 3, 32, 32) * 255).round().byte().numpy()
    first, again = (corrupt(pixels, CORRUPTIONS[name], np.random.default_rng(0)) for _ in range(2))
    assert np.array_equal(first, again)
    return torch.from_numpy(first) / 255


def colour(*values):
    return torch.tensor(values).view(3, 1, 1)


def dot(row, column):
    return torch.zeros(32, 32).index_put((torch.tensor(row), torch.tensor(column)), torch.tensor(1.0))


def roughness(images):
    return images.diff(dim=-1).abs().mean().item()


@pytest.mark.parametrize(
    ("name", "dark", "bright"),
    [("gaussian noise", 0.1, 0.1), ("shot noise", 0.0775, 0.1095), ("speckle noise", 0.06, 0.12)],
)
def test_a_noise_has_its_spread_at_each_brightness(name, dark, bright):
    for level, spread in ((0.3, dark), (0.6, bright)):
        noisy = after(name, level)
        assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((level, spread), abs=0.004)


def test_impulses_turn_seven_percent_black_or_white():
    noisy = after("impulse noise", 0.4)
    assert [(noisy == value).float().mean().item() for value in (0, 1, 0.4)] == pytest.approx(
        [0.035, 0.035, 0.93], abs=0.004
    )


@pytest.mark.parametrize(
    ("name", "before", "expected"),
    [
        ("brightness", (0.4, 0.2, 0.1), (0.7, 0.35, 0.175)),
        ("saturate", (0.8, 0.64, 0.64), (0.8, 0.24, 0.24)),
        ("clean", (0.8, 0.6, 0.2), (0.8, 0.6, 0.2)),
    ],
)
def test_a_colour_becomes(name, before, expected):
    assert after(name, colour(*before))[0, :, 0, 0].tolist() == pytest.approx(expected, abs=0.01)


def test_contrast_shrinks_about_the_mean():
    flat = after("contrast", TEXTURE)
    assert (flat.mean().item(), (flat.std() / TEXTURE.std()).item()) == pytest.approx((0.5, 0.15), abs=0.005)


def test_each_blur_spreads_a_dot_in_its_own_way():
    gaussian, defocus = (after(name, dot(16, 16))[0, 0] for name in ("gaussian blur", "defocus blur"))
    assert gaussian[16, 16:19].tolist() == pytest.approx([0.159, 0.0965, 0.0215], abs=0.004)
    assert defocus[15:18, 15:18].flatten().tolist() == pytest.approx([1 / 9] * 9, abs=0.004)
    motion = after("motion blur", dot(16, 16))[:, 0]
    assert motion[..., 17:].sum() == 0 and motion[..., :16].sum() > 0.5 * motion.sum()
    zoom = after("zoom blur", dot(16, 26))[0, 0]
    assert zoom[:, :26].sum() < 0.1 * zoom[:, 27:].sum() and zoom[:15].sum() == 0


def test_glass_shuffles_pixels_and_elastic_moves_them_smoothly():
    ramp = torch.linspace(0, 1, 32).expand(32, 32)
    glass, elastic = (after(name, ramp) for name in ("glass blur", "elastic"))
    for warped in (glass, elastic):
        assert warped.mean().item() == pytest.approx(0.5, abs=0.01) and 0.005 < (warped - ramp).abs().mean() < 0.05
    assert (glass.diff(dim=-1) < 0).float().mean() > 0.1 > (elastic.diff(dim=-1) < 0).float().mean()


def test_pixelate_leaves_twenty_columns_and_jpeg_drops_fine_colour():
    assert len(after("pixelate", TEXTURE)[0, 0].unique(dim=1).T) == 20
    compressed = after("jpeg", TEXTURE)
    assert roughness(compressed[:, 0] - compressed[:, 2]) < 0.2 * roughness(TEXTURE[:, 0] - TEXTURE[:, 2])
    assert roughness(compressed.mean(dim=1)) > 0.7 * roughness(TEXTURE.mean(dim=1))


def test_the_weather():
    snow, frost, fog = (after(name, 0.2) for name in ("snow", "frost", "fog"))
    assert snow.min().item() == pytest.approx(0.32, abs=0.01) and snow.max() > 0.5
    assert frost.min() > 0.25 and (frost[:, 2] > frost[:, 0]).all() and roughness(frost) > 0.01
    assert fog.max().item() == pytest.approx(0.2, abs=0.005) and fog.min() < 0.03 and roughness(fog) < 0.01


def test_spatter_covers_some_of_the_picture_with_brown():
    muddy = after("spatter", 1.0).movedim(1, -1)
    spots = muddy[muddy[..., 0] < 1]
    assert 0.005 < len(spots) / (16 * 32 * 32) < 0.3 and (spots.diff(dim=1) < 0).all() and spots.max() < 0.45
