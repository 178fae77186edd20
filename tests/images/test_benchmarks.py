import gzip
import struct
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.examine.folds import assign_folds
from raydebias.images.preparing import prepare
from tests.helpers import digits, digits_data, unseen


def test_each_class_has_exactly_its_ratio_and_the_test_set_no_bias():
    dataset = digits(3000, 0.9)
    for split, ratio in ((dataset.train, 0.9), (dataset.val, 0.9), (unseen(digits_data(3000, 0.9)), 0.1)):
        for label in range(10):
            counts = split.bias[split.labels == label].bincount(minlength=10).tolist()
            assert counts.pop(label) == round(ratio * (split.labels == label).sum().item())
            assert max(counts) - min(counts) <= 1


def test_the_drawings_of_a_digit_stay_in_one_fold():
    dataset = digits(3000, 0.9)
    units, labels = dataset.units, dataset.labels
    assert np.array_equal(load_digits().target[units], labels)
    assert len(set(units)) < 1451 and not set(units) & set(digits_data(3000, 0.9).test.units)
    folds = assign_folds(labels, units, 5, seed=0).tolist()
    assert len(set(folds)) == 5 and len(set(zip(units, folds, strict=True))) == len(set(units))


def test_the_colour_is_the_one_that_the_bias_value_names():
    dataset = digits()
    red, green, blue = dataset.train.inputs.float().sum(dim=(2, 3)).T
    looks = {
        "red": (red > 3 * green) & (red > 2.5 * blue) & (blue > green),
        "blue": (blue > 2.5 * green) & (green > 3 * red),
        "olive": (green > 1.5 * red) & (red > 3 * blue),
    }
    for name, seen in looks.items():
        assert torch.equal(seen, dataset.train.bias == dataset.summary.bias_values.index(name))
    hues = torch.nn.functional.normalize(torch.stack([red, green, blue], dim=1))
    same_value = dataset.train.bias[:, None] == dataset.train.bias
    assert torch.equal(torch.cdist(hues, hues) < 0.08, same_value)


def test_label_noise_spares_the_images_and_the_test_labels():
    clean, noisy = digits(), digits(noise=0.1)
    assert (clean.train.labels != noisy.train.labels).sum() == (clean.val.labels != noisy.val.labels).sum() == 30
    assert (
        torch.equal(clean.train.inputs, noisy.train.inputs) and clean.summary.fingerprint != noisy.summary.fingerprint
    )
    assert torch.equal(unseen(digits_data()).labels, unseen(digits_data(noise=0.1)).labels)


@pytest.mark.parametrize(("source", "dataset"), [("colored-mnist", "MNIST"), ("corrupted-cifar10", "CIFAR10")])
def test_a_failed_download_says_where_to_put_the_files(tmp_path, source, dataset):
    offline = mock.patch(f"torchvision.datasets.{dataset}", side_effect=OSError)
    with offline, pytest.raises(InputError, match=str(tmp_path)):
        prepare(DataSpec(source=source, root=str(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "sizes", "some_class"),
    [
        ({"source": "colored-mnist"}, [55_000, 5000, 10_000], "7"),
        ({"source": "corrupted-cifar10", "max_images": 500}, [500, 500, 500], "frog"),
        ({"source": "bar", "split_rule": "stratified", "image_size": 32}, [1650, 290, 654], "pole vaulting"),
    ],
)
def test_real_data_is_found_under_its_root(real_data, settings, sizes, some_class):
    dataset = prepare(DataSpec(root=str(real_data), **settings))
    assert list(dataset.summary.sizes.values()) == sizes and some_class in dataset.summary.classes
    assert not dataset.images.unreadable


def test_mnist_keeps_the_fingerprint_that_stored_studies_have(real_data):
    spec = DataSpec(source="colored-mnist", root=str(real_data), max_images=3000, label_noise=0.1)
    assert prepare(spec).summary.fingerprint == "10d3194ca527debf1b24"


@pytest.mark.parametrize(
    "damage",
    [gzip.compress, lambda data: data[:-1], lambda data: b"", lambda data: data],
    ids=["packed", "cut short", "empty", "too few digits"],
)
def test_damaged_mnist_files_are_refused(tmp_path, damage):
    folder = tmp_path / "MNIST/raw"
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 2051, 1, 28, 28) + bytes(28 * 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(damage(images))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2IB", 2049, 1, 7))
    with pytest.raises(InputError, match=f"{folder} is damaged or still packed"):
        prepare(DataSpec(source="colored-mnist", root=str(tmp_path)))
