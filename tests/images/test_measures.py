"""Plain numbers about pixels."""

import numpy as np
import pytest

from raydebias.config.sections import DataSpec
from raydebias.examine.measures import measures
from raydebias.images.decoding.pixels import pixels_of
from raydebias.images.preparing import prepare
from tests.helpers import class_folders


@pytest.mark.parametrize("is_generated", [True, False])
def test_some_rows_are_measured_alone_and_only_a_users_are_stored(tmp_path, monkeypatch, is_generated):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    class_folders(tmp_path / "images", each=20)
    dataset = prepare(DataSpec(max_images=30) if is_generated else DataSpec(source=str(tmp_path / "images")))
    first_of_val = dataset.summary.sizes["train"]
    rows = [1, first_of_val - 1, first_of_val, first_of_val + 1]

    some = measures(dataset.pooled.of_rows(rows))

    stored = sum(len(np.load(path)) for path in tmp_path.glob("cache/pictures/measures-*/*.keys.npy"))
    assert stored == (0 if is_generated else len(rows))
    colours = pixels_of(dataset.pooled, rows).mean(axis=(2, 3)) / 255
    assert some["brightness of the whole picture"][:, 0] == pytest.approx(colours @ [0.299, 0.587, 0.114], abs=1e-5)
    for name, values in measures(dataset.pooled).items():
        assert some[name] == pytest.approx(values[rows], abs=1e-5)
    assert len(measures(dataset.pooled.of_rows([0]))["sharpness"]) == 1
