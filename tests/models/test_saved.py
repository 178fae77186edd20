import errno
import shutil
from unittest import mock

import pytest
import torch
from pyarrow import fs

from raydebias.models.classifier import Classifier
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.saved import SavedModel, load_model, save_backbone, save_model
from raydebias.store import folder
from raydebias.store.bucket import Bucket
from raydebias.store.folder import Folder

CARD = {"preprocessing": {"shape": (3, 8, 8)}, "backbone": "convnet", "encoders": 1, "head_width": 4, "classes": "ab"}
CARD |= {"input_size": None, "temperature": 1, "ignores": [], "zoom": 1, "first_look": None, "frozen": None}
CARD |= dict.fromkeys(("names", "offsets", "training_shares", "expected_shares"))


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_without_hard_links_a_model_still_works_alone(tmp_path, monkeypatch, place):
    model = SavedModel(CARD, Ignored()).eval()
    backbone = FrozenBackbone("convnet", (3, 8, 8), None)
    backbone.encoder = model.encoder
    for name in ("backbones", "models/erm/seed-0", ".written/models/erm/seed-0"):
        (tmp_path / "out" / name).mkdir(parents=True)
    bucket = Bucket("s3://out")
    bucket.system = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(folder, "bucket_at", lambda *_: bucket)
    out = Folder.at("s3://out" if place == "bucket" else tmp_path / "out")
    save_backbone(out, backbone)
    (stored,) = tmp_path.glob("out/backbones/*")
    stored.write_bytes(b"")  # As an upload that was cut short leaves it.
    save_backbone(out, backbone)
    head = Classifier(torch.nn.Identity(), 0, model.head)
    with mock.patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        save_model(out / "models/erm/seed-0", head, CARD | {"frozen": backbone.facts["weights"]}, out)
    alone = shutil.move(tmp_path / "out/models/erm/seed-0", tmp_path / "alone")
    shutil.rmtree(tmp_path / "out")
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(load_model(alone)(images), model(images))
