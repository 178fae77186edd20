import json
import sys

import numpy as np
import onnx
import onnxruntime
import torch

from raydebias import load_model
from raydebias.serving import export
from tests.helpers import ROOT, cli

MODEL = ROOT / "tests/stored/model-4"


def gives_the_models_logits(path):
    model = load_model(MODEL)
    images = torch.rand(3, *model.input_shape)
    logits = onnxruntime.InferenceSession(path).run(["logits"], {"images": images.numpy()})[0]
    return np.allclose(logits, model(images).detach(), atol=1e-4)


def test_a_file_states_its_opset_and_nothing_of_this_machine(tmp_path):
    result = cli("export", MODEL, "--out", tmp_path / "new/model.onnx")
    (path,) = (tmp_path / "new").iterdir()
    file = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in file.opset_import] == [("", 18)] and "opset 18" in result.stdout
    for local in (ROOT, sys.prefix, tmp_path, "stack_trace", '.py"'):
        assert str(local).encode() not in path.read_bytes()
    about = {entry.key: json.loads(entry.value) for entry in file.metadata_props}
    assert about == {key: json.loads((MODEL / "model.json").read_bytes())[key] for key in ("classes", "preprocessing")}
    assert gives_the_models_logits(path)


def test_large_weights_go_beside_the_file_and_over_nobody_elses(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_WEIGHT_BYTES", 1000)
    (tmp_path / "mine.onnx.data").write_text("mine")
    refused = cli("export", MODEL, "--out", tmp_path / "mine.onnx")
    assert refused.exit_code == 2 and (tmp_path / "mine.onnx.data").read_text() == "mine"
    for _ in range(2):
        assert "model.onnx.data" in cli("export", MODEL, "--out", tmp_path / "first/model.onnx").stdout
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    sizes = {path.name: path.stat().st_size for path in moved.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"} and sizes["model.onnx"] < sizes["model.onnx.data"]
    assert gives_the_models_logits(moved / "model.onnx")
