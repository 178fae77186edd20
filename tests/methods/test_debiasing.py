"""At a ratio where ERM takes the shortcut, with the real proxy."""

import pytest

from raydebias.methods.registry import BUILT_IN
from tests.helpers import search

pytestmark = pytest.mark.slow
EXCEPTIONS = {
    "mixup": "It does not aim at shortcuts.",
    "cvar_dro": "A batch's worst tenth is mostly not conflicts.",
    "hex": "Grey-level texture does not see colour.",
    "rebias": "Features that are independent of the colour are also independent of the label.",
    "end": "Few batches hold a class in two colours.",
}
DEBIASING = [name for name in BUILT_IN if name not in ("erm", *EXCEPTIONS)]


@pytest.fixture(scope="module")
def accuracies(tmp_path_factory):
    epochs = {"meta_mixup": 3, "group_dro": 4, "repair": 4, "jtt": 4}
    methods = {name: {"train": {"epochs": epochs.get(name, 8)}} for name in ("erm", *DEBIASING)}
    sections = {"data": {"max_images": 10_000, "bias_ratio": 0.98}, "proxy": {"epochs": 3}}
    train = {"lr": 3e-3, "batch_size": 128, "precision": "fp32"}
    output = search(tmp_path_factory.mktemp("debiasing"), methods=methods, train=train, **sections)
    return {row["label"]: row["test_accuracy"] for row in output.results}


@pytest.mark.parametrize("name", DEBIASING)
def test_it_beats_erm(accuracies, name):
    assert accuracies[name] > accuracies["erm"] + 0.03, accuracies
