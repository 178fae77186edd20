import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as T

from raydebias.config.sections import ModelSpec, TrainSpec
from raydebias.images.batches import Loader, augment, jitter, one_ahead, resized_crop
from raydebias.images.dataset import Split
from raydebias.images.decoding.pictures import Framing, load_picture
from raydebias.models.choice import centre_crop

IMAGES = 0.3 + 0.3 * torch.rand(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def augmented(images, own=slice(None), **train):
    return augment(images[own], TrainSpec(**train), np.random.default_rng(0), len(images), own)


def test_flip_and_crop_only_mirror_and_shift():
    images = torch.arange(25).view(1, 1, 5, 5).expand(200, 3, 5, 5)
    assert {tuple(image[0, 0].tolist()) for image in augmented(images, flip=True)} == {(0, 1, 2, 3, 4), (4, 3, 2, 1, 0)}
    assert set(augmented(images, crop=1)[:, 0, 2, 2].tolist()) == {6, 7, 8, 11, 12, 13, 16, 17, 18}


def test_a_resized_crop_is_a_box_inside_the_picture_of_at_least_its_area():
    ramp = (torch.arange(64) + 0.5) / 64
    places = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(300, 2, 64, 64)
    boxes = resized_crop(places, 0.3, np.random.default_rng(0).random((4, 300)))
    height, width = ((boxes[:, at, 47, 47] - boxes[:, at, 15, 15]) * 2 for at in (0, 1))
    assert 0.299 < (height * width).min() < 0.32 and 0.98 < (height * width).max() < 1.001
    assert 0.749 < (height / width).min() < 0.8 and 1.25 < (height / width).max() < 1.334
    centre = boxes[:, 0, 31:33, 0].mean(dim=1)
    assert (centre - height / 2).min() > -1e-4 and (centre + height / 2).max() < 1 + 1e-4


@pytest.mark.parametrize(
    ("at", "reference"), [*enumerate([T.adjust_brightness, T.adjust_contrast, T.adjust_saturation])]
)
def test_jitter_changes_what_torchvision_does(at, reference):
    changes = np.zeros((4, 6))
    changes[at] = 0.3
    torch.testing.assert_close(jitter(IMAGES, changes), reference(IMAGES, 1.3), atol=1e-3, rtol=0)


def test_the_hue_turns_at_one_brightness():
    turned = jitter(IMAGES, np.repeat([[0], [0], [0], [0.5]], 6, axis=1))
    torch.testing.assert_close(T.rgb_to_grayscale(turned), T.rgb_to_grayscale(IMAGES), atol=1e-3, rtol=0)
    assert (turned - IMAGES).abs().mean() > 0.02


def test_a_worker_augments_its_rows_as_one_process_would():
    train = {"flip": True, "crop": 2, "resized_crop": 0.5, "jitter": 0.4}
    torch.testing.assert_close(augmented(IMAGES, slice(2, 5), **train), augmented(IMAGES, **train)[2:5])


def test_the_next_batch_is_loading_while_this_one_is_used():
    split = Split(torch.rand(9, 3, 64, 64), torch.zeros(9), None).where(torch.arange(9) > 2)
    loader, steps = Loader(split, torch.device("cpu")), torch.arange(6).split(2)
    for step, rows in enumerate(one_ahead(loader.prefetch(rows, slice(None)) or rows for rows in steps)):
        assert torch.equal(loader.load(rows, slice(None)), split.inputs[rows + 3])
        assert [id(waiting) for waiting in loader.pending] == [*map(id, steps[step + 1 : step + 2])]


def test_a_centre_crop_is_the_backbones_own():
    import timm

    name = "resnet50.a1_in1k"
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)).resize((800, 500))
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = timm.data.create_transform(**config, normalize=False)(photo).numpy().astype(int)
    cropped, squashed = (
        load_picture(np.asarray(photo), Framing(224, crop)) for crop in (centre_crop(ModelSpec(backbone=name)), None)
    )
    assert np.abs(cropped - expected).mean() < 1.5 and np.abs(squashed - expected).mean() > 20
