"""What a notebook passes: data in memory, a dict as the space, a class as the method."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import raydebias
from raydebias import InputError
from raydebias.api.arguments import as_seconds, as_source
from raydebias.config.sections import DataSpec
from raydebias.images.decoding.pixels import pixels_of
from raydebias.images.preparing import prepare
from tests.helpers import ROOT, TINY, names_by_split, without_ray

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
LABELS = np.arange(30) % 2
MODEL = ROOT / "tests/stored/model-1"


class Pets(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return Image.fromarray(IMAGES[index]), int(LABELS[index])


class Scaled(raydebias.Method):
    class Config(raydebias.Settings):
        scale: float = 1.0

    def updates(self, batch):
        yield raydebias.Update(
            F.cross_entropy(self.config.scale * self.model(batch.inputs), batch.labels), self.optimizer
        )


FLOATS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    "data",
    [
        (FLOATS, torch.from_numpy(LABELS)),
        ([*map(Image.fromarray, IMAGES)], [*map(str, LABELS)]),
        [IMAGES.astype(int), LABELS[:, None].astype(float)],
        torch.utils.data.TensorDataset(FLOATS, torch.from_numpy(LABELS)),
    ],
)
def test_every_form_of_one_data_set_is_one_source(data):
    assert as_source(data) == as_source((IMAGES, LABELS))


def test_the_pixels_and_names_arrive():
    dataset = prepare(DataSpec(source=as_source(Pets())))
    row = int(names_by_split(dataset)["train"][0].rpartition(" ")[2]) - 1
    assert dataset.summary.classes == ["cat", "dog"]
    assert np.array_equal(pixels_of(dataset.pooled, [0])[0].transpose(1, 2, 0), IMAGES[row])


def test_predict_and_evaluate_take_data_in_memory():
    confidence, labels = raydebias.load_model(MODEL)(FLOATS).softmax(dim=1).max(dim=1)
    for images in (IMAGES, FLOATS, Pets(), (IMAGES, LABELS)):
        rows = raydebias.predict(MODEL, images)
        assert [row["confidence"] for row in rows] == pytest.approx(confidence.tolist(), abs=1e-5)
    assert len(raydebias.predict(MODEL, IMAGES[0])) == 1
    assert raydebias.evaluate(raydebias.load_model(MODEL), Pets())["correct"] == (labels.numpy() == LABELS).sum()


def space():
    scale = {"low": np.float32(0.5), "high": 2}
    return TINY | {"data": {}, "methods": {"erm": None, "mine": {"method": Scaled, "scale": scale}}}


@pytest.mark.slow
def test_a_dict_with_a_class_is_searched_and_resumes(tmp_path):
    with without_ray():
        raydebias.tune(space(), data=(IMAGES, LABELS), out=tmp_path, trials=2)
        output = raydebias.tune(space(), data=(IMAGES, LABELS), out=tmp_path)
    assert len({row["scale"] for row in output.trials if row["label"] == "mine"}) == 3
    assert raydebias.train(Scaled, data=Pets(), overrides={"proxy.epochs": 1}).results[0]["label"] == "Scaled"


@pytest.mark.slow
def test_a_class_reaches_rays_workers(tmp_path):
    output = raydebias.tune(space(), data=Pets(), out=tmp_path, trials=1)
    assert [row["state"] for row in output.trials] == ["complete"] * 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: raydebias.tune(3), "space is a file"),
        (lambda: raydebias.tune({"methods": {"erm": object()}}), "not object"),
        (lambda: raydebias.tune({"methods": {"emr": {}}}), "^space: methods.emr"),
        (lambda: raydebias.tune("meta_mixup", out=3), "out is a path"),
        (lambda: raydebias.tune("meta_mixup", overrides=3), "overrides is"),
        (lambda: raydebias.tune("meta_mixup", time_limit="10"), "with its unit"),
        (lambda: raydebias.tune("own_images", data=IMAGES), "not ndarray"),
        (lambda: raydebias.train(int), "subclass of raydebias.Method"),
        (lambda: raydebias.train("erm", data={"a": 1}), "not dict"),
        (lambda: raydebias.audit((IMAGES, LABELS[:5])), "30, 5"),
        (lambda: raydebias.audit((FLOATS - 0.5, LABELS)), "do not normalise"),
        (lambda: raydebias.audit((IMAGES.reshape(30, -1), LABELS)), r"shape \(192,\)"),
        (lambda: raydebias.audit((IMAGES, np.eye(2)[LABELS])), "one name or number"),
        (lambda: raydebias.audit(None), "--data"),
        (lambda: raydebias.predict(3, IMAGES), "model is"),
        (lambda: raydebias.predict(MODEL, 3), "not int"),
        (lambda: raydebias.predict(MODEL, [None]), "Image 0"),
        (lambda: raydebias.evaluate(MODEL, 3), "not int"),
        (lambda: raydebias.evaluate(MODEL, Pets(), overrides={"train.lr": 1}), "only settings under `data`"),
    ],
)
def test_any_other_type_is_an_input_error(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_time_limits_as_people_type_them():
    assert [as_seconds(text) for text in ("90s", "10m", "2H", "1h30m", "1.5 min", 45)] == [90, 600, 7200, 5400, 90, 45]
