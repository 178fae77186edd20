from dataclasses import replace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from raydebias.errors import InputError
from raydebias.models.backbones import make_encoder
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.nuisances.surroundings import Surroundings, draw_donors, swapped, without_subjects
from raydebias.models.patch_kinds import PatchKinds, without_rims
from raydebias.models.subject import FILL, features_and_tokens, locate, look_again
from raydebias.serving.export import write_onnx

SIDE = 64
RED = torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1)
GROUNDS = torch.tensor([[0.1, 0.7, 0.2], [0.1, 0.2, 0.8]]).view(2, 3, 1, 1)


class PatchColours(nn.Module):
    """A backbone whose tokens are its patches' mean colours."""

    def __init__(self, patch=8):
        super().__init__()
        self.block = nn.AvgPool2d(patch)
        self.feature_info = [{"module": "block", "num_chs": 3}]

    def forward(self, images):
        return self.block(images).mean(dim=(2, 3))


def red_boxes(count=24, seed=0):
    """Red boxes, 32 wide and 20 high and off the patches' grid, on green and blue by turns. Also their masks."""
    generator = torch.Generator().manual_seed(seed)
    masks = torch.zeros(count, 1, SIDE, SIDE, dtype=torch.bool)
    for mask in masks:
        top, left = torch.randint(9, 23, (2,), generator=generator).tolist()
        mask[:, top : top + 20, left : left + 32] = True
    images = torch.where(masks, RED, GROUNDS[torch.arange(count) % 2])
    return images + 0.01 * torch.randn(images.shape, generator=generator), masks


def tokens_of(images):
    return features_and_tokens(PatchColours(), images)[1]


@pytest.fixture(scope="module")
def kinds():
    return PatchKinds.fit(tokens_of(red_boxes()[0]), kinds=3)


def subjects_of(kinds, images, larger=None, encoder=None):
    ignored = Ignored({"surroundings": Surroundings(kinds.finder())})
    source = images if larger is None else larger
    side = images.shape[-1]
    return ignored.pictures(source, ignored.first_look(encoder or PatchColours(), source, side), side)


def overlap(first, second):
    return float((first & second).sum() / (first | second).sum())


def test_masks_follow_the_subjects_outline_within_patches(kinds):
    images, masks = red_boxes(seed=1)
    scores = kinds.finder().scores(tokens_of(images))
    subjects = locate(images, scores)
    rough = F.interpolate(scores, SIDE, mode="bilinear") > 0
    assert subjects.found.all()
    assert overlap(subjects.masks, masks) > 0.95 > overlap(rough, masks)


def test_the_subject_is_enlarged_unstretched_and_nothing_of_its_ground_is_left(kinds):
    images, _ = red_boxes(seed=1)
    alone = subjects_of(kinds, images)
    red = ((alone - RED).abs() < 0.1).all(dim=1)
    assert red.any(dim=1).float().mean() > 0.9
    assert red.any(dim=2).float().mean() == pytest.approx(20 / 32, abs=0.08)
    for ground in GROUNDS:
        assert not ((alone - ground).abs() < 0.1).all(dim=1).any()
    assert torch.allclose(alone[:, :, 0, 0], torch.tensor(FILL))


def test_a_picture_with_no_subject_stays_whole_whatever_shares_its_batch(kinds):
    images, _ = red_boxes(2)
    images[0] = GROUNDS[0] + torch.linspace(0, 0.05, SIDE)
    finder = kinds.finder()
    together = subjects_of(kinds, images)
    assert locate(images, finder.scores(tokens_of(images))).found.tolist() == [False, True]
    assert torch.allclose(together[0], images[0], atol=1e-5)
    assert torch.allclose(together[1:], subjects_of(kinds, images[1:]), atol=1e-5)


def test_a_larger_copy_gives_detail_that_the_scored_one_lacks(kinds):
    images, _ = red_boxes(2)
    larger = F.interpolate(images, scale_factor=4)
    larger[:, 1] += 0.08 * torch.tensor([1, 1, -1, -1]).repeat(SIDE)
    assert torch.allclose(F.avg_pool2d(larger, 4), images, atol=1e-6)
    plain = subjects_of(kinds, images)
    zoomed = subjects_of(kinds, images, larger)
    assert zoomed.shape == plain.shape
    assert (zoomed - plain).abs().mean() < 0.04
    assert zoomed[:, 1, 24:40, 24:40].std() > 3 * plain[:, 1, 24:40, 24:40].std()


def test_a_users_choice_of_kinds_replaces_the_rule(kinds):
    images, masks = red_boxes()
    assert kinds.kept.tolist() == [True, False, False]
    opposite = replace(kinds, kept=~kinds.kept).finder()
    assert overlap(locate(images, opposite.scores(tokens_of(images))).masks, ~masks) > 0.9


def test_a_mark_of_the_subjects_colour_stays_out_where_the_scores_are_sure():
    images = GROUNDS[:1].expand(1, 3, SIDE, SIDE).clone()
    images[:, :, 8:40, 8:56] = RED
    images[:, :, 45:46, 20:44] = RED
    scores = torch.full((1, 1, 8, 8), -1.0)
    scores[:, :, 1:5, 1:7] = 1
    masks = locate(images, scores).masks
    assert masks[0, 0, 20, 30]
    assert not masks[0, 0, 45].any()


@pytest.mark.parametrize(("leaf_patches", "is_kept"), [(20, False), (0, True)])
def test_a_central_kind_like_the_ground_is_a_rim_only_beside_another_subject(leaf_patches, is_kept):
    leaf, vein, lone, rim, ground = [1, 0, 0, 0], [1, 0.3, 0, 0], [0, 0, 0, 1], [0.3, 0, 1, 0], [0, 0, 1, 0]
    central = torch.tensor([True, True, True, True, False])
    counts = torch.tensor([[20, 5, 5, 0, 70], [leaf_patches, 0, 0, 8, 70]])
    kept = without_rims(torch.tensor([leaf, vein, lone, rim, ground]), central, counts)
    assert kept.tolist() == [True, True, True, is_kept, False]


def test_a_seed_decides_the_kinds_and_leaves_other_random_numbers_alone():
    tokens = torch.randn(6, 6, 6, 8, generator=torch.Generator().manual_seed(0))
    state = torch.get_rng_state()
    first, again, other = (PatchKinds.fit(tokens, seed) for seed in (1, 1, 2))
    assert torch.equal(first.maps, again.maps)
    assert not torch.equal(first.maps, other.maps)
    assert torch.equal(state, torch.get_rng_state())


def test_blank_pictures_have_one_kind_and_no_subject():
    images = torch.full((2, 3, SIDE, SIDE), 0.5)
    kinds = PatchKinds.fit(tokens_of(images))
    assert len(kinds.centres) == 1
    assert torch.allclose(subjects_of(kinds, images), images, atol=1e-6)


def test_tiles_have_their_kind_in_the_middle_and_only_from_images_that_hold_it(kinds):
    images, _ = red_boxes(6)
    tiles = kinds.tiles(images, tokens_of(images), count=4)
    assert [tuple(each.shape) for each in tiles] == [(4, 3, 24, 24), (3, 3, 24, 24), (3, 3, 24, 24)]
    assert (tiles[0][:, :, 12:13, 12:13] - RED).abs().max() < 0.1
    for ground in tiles[1:]:
        assert (ground[:, 0, 12, 12] < 0.2).all()


@pytest.mark.parametrize(
    ("name", "side", "grid"), [("test_vit", 96, 6), ("test_resnet", 168, 6), ("test_convnext", 160, 5)]
)
def test_timm_backbones_give_a_grid_of_tokens_beside_their_usual_features(name, side, grid):
    encoder = make_encoder(name, (3, side, side))[0].eval()
    images = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    features, tokens = features_and_tokens(encoder, images)
    assert tokens.shape[:3] == (2, grid, grid)
    assert torch.equal(features, encoder(images))
    assert subjects_of(PatchKinds.fit(tokens, kinds=4), images, encoder=encoder).shape == images.shape


@pytest.mark.parametrize(
    ("name", "shape", "why"),
    [("mlp", (8, 8), "no blocks"), ("test_resnet", (64, 64), "2×2 places"), ("test_resnet", (160, 192), "square")],
)
def test_a_backbone_that_cannot_find_a_subject_says_why(name, shape, why):
    with pytest.raises(InputError, match=why):
        features_and_tokens(make_encoder(name, (3, *shape))[0].eval(), torch.zeros(1, 3, *shape))


def test_bf16_does_not_reach_the_outline(kinds):
    images, _ = red_boxes(4)
    scores = kinds.finder().scores(tokens_of(images))
    with torch.autocast("cpu", torch.bfloat16):
        alone = look_again(images, scores, SIDE)
    assert torch.equal(alone, look_again(images, scores, SIDE))


class Twice(nn.Module):
    """What the exporter needs of a saved model."""

    def __init__(self, encoder, kinds):
        super().__init__()
        self.encoder = encoder
        self.ignored = Ignored({"surroundings": Surroundings(kinds.finder())})
        self.input_shape = (3, SIDE, SIDE)
        self.classes = []
        self.preprocessing = {}
        self.familiarity = None

    def judge(self, images):
        return self(images), None

    def forward(self, images):
        alone = self.ignored.pictures(images, self.ignored.first_look(self.encoder, images, SIDE), SIDE)
        return torch.cat([self.encoder(alone), alone.flatten(1)], dim=1)


@pytest.mark.slow
def test_onnx_looks_again_as_torch_does_in_a_batch_of_any_size(kinds, tmp_path):
    images, _ = red_boxes(5, seed=1)
    images[2] = GROUNDS[0]
    model = Twice(PatchColours(), kinds).eval()
    write_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (images, images[:1]):
        exported = torch.from_numpy(session.run(["logits"], {"images": batch.numpy()})[0])
        assert torch.allclose(exported, model(batch), atol=1e-3)


def test_a_swap_keeps_the_subject_and_has_the_donors_ground_without_its_subject():
    images, masks = red_boxes(8)
    labels = torch.arange(8) % 2
    donors = draw_donors(labels, seed=0)
    assert (labels[donors] != labels).all()
    assert torch.equal(donors, draw_donors(labels, seed=0))
    swaps = swapped(images, masks, images[donors], masks[donors])
    assert torch.allclose(swaps, torch.where(masks, RED, GROUNDS[1 - labels]), atol=0.06)
    assert torch.equal(swaps * masks, images * masks)


def test_a_picture_that_is_all_subject_gives_grey_surroundings():
    images, masks = red_boxes(1)
    assert torch.allclose(without_subjects(images, torch.ones_like(masks)), torch.tensor(0.5))
