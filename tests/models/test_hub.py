"""Pretrained weights where the hub cannot be reached. The hub and the proxy are one server on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

from raydebias import RunError
from raydebias.models.backbones import cached_weights, make_encoder
from raydebias.models.frozen import magnitude

NAME = "test_resnet.r160_in1k"
COMMIT = "c" * 40
# The hub's client reads the environment once, so each case needs a process.
LOAD = """
import json, sys
from raydebias import RunError
from raydebias.models.backbones import make_encoder
from raydebias.models.frozen import magnitude

for name in sys.argv[1:]:
    try:
        print(json.dumps(magnitude(make_encoder(name, (3, 16, 16), True)[0][1])))
    except RunError as error:
        print(json.dumps(str(error)))
"""


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return timm.create_model(NAME, num_classes=0)


def cache_file(cache, repository, file, data):
    folder = cache / f"models--{repository.replace('/', '--')}"
    for path, contents in ((folder / "refs/main", COMMIT.encode()), (folder / "snapshots" / COMMIT / file, data)):
        path.parent.mkdir(parents=True)
        path.write_bytes(contents)
    return path


@pytest.fixture
def server(network):
    weights = safetensors.torch.save(network.state_dict())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            server.requests.append(self.path)
            self.send_error(403)

        def do_HEAD(self):
            server.requests.append(self.path)
            if server.answers:  # Otherwise the connection drops.
                self.send_response(200)
                for header in (("Content-Length", len(weights)), ("ETag", "e" * 64), ("X-Repo-Commit", COMMIT)):
                    self.send_header(*header)
                self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights * server.answers)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.answers = False
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def load(home, *names, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
    kept = {name: value for name, value in kept.items() if not name.startswith("HF_")}
    environment = kept | {"HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    done = subprocess.run([sys.executable, "-c", LOAD, *names], env=environment, capture_output=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a proxy refuses", "connections drop"])
def test_cached_weights_need_no_request_and_others_fail_after_one(tmp_path, network, server, fault):
    cache_file(tmp_path / "hub", f"timm/{NAME}", "model.safetensors", safetensors.torch.save(network.state_dict()))
    variables = {"HF_ENDPOINT": f"http://{server.address}"}
    if fault == "a proxy refuses":
        variables = {"HF_ENDPOINT": f"https://{server.address}", "HTTPS_PROXY": f"http://{server.address}"}
    *loaded, message = load(tmp_path, NAME, "test_resnet", "test_vit.r160_in1k", **variables)
    assert loaded == [pytest.approx(magnitude(network))] * 2 and len(server.requests) == 1
    assert ("403" in message) == (fault == "a proxy refuses")
    assert "To work offline" in message and "models--timm--test_vit.r160_in1k" in message


@pytest.mark.slow
def test_weights_are_downloaded_once(tmp_path, network, server):
    server.answers = True
    loaded = load(tmp_path, NAME, NAME, NAME, HF_ENDPOINT=f"http://{server.address}")
    assert loaded == [pytest.approx(magnitude(network))] * 3
    assert len(server.requests) == 3  # Ours, and then timm's HEAD and GET.


@pytest.mark.parametrize(
    ("name", "repository", "file"),
    [
        ("vit_tiny_patch16_224", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "model.safetensors"),
        ("resnet18.a1_in1k", "timm/resnet18.a1_in1k", "pytorch_model.bin"),
    ],
)
def test_a_download_is_found_under_any_of_its_names(tmp_path, monkeypatch, name, repository, file):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    path = cache_file(tmp_path, repository, file, b"")
    assert cached_weights(name) == {"file": str(path), "custom_load": False}


def test_a_damaged_download_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    path = cache_file(tmp_path, f"timm/{NAME}", "model.safetensors", b"half")
    with pytest.raises(RunError, match=f"delete {path}"):
        make_encoder(NAME, (3, 16, 16), True)
