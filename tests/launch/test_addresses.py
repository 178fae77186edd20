"""Which cluster a command joins, and what goes past a proxy."""

import http.server
import os
import shutil
import socket
import threading

import pytest

from raydebias.launch.addresses import address_file, bypassing_proxies, cluster_address
from tests.helpers import ROOT, run, space_file
from tests.launch.clusters import quiet_environment, recording_proxy


@pytest.fixture
def running(tmp_path, monkeypatch):
    """The address of what looks like a cluster that `ray start` left."""
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        address_file().parent.mkdir()
        address_file().write_text(address)
        yield address


@pytest.mark.parametrize("stub", [None, "", "provider: {type: local}"])
def test_a_running_cluster_is_joined_only_when_asked(running, tmp_path, monkeypatch, stub):
    if stub is not None:
        (tmp_path / "ray_bootstrap_config.yaml").write_text(stub)
    assert [cluster_address(asked) for asked in (None, "local", "auto", running)] == [None, None, running, running]
    monkeypatch.setenv("RAY_ADDRESS", running)
    assert [cluster_address(asked) for asked in (None, "local")] == [running, None]


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_the_head_of_a_cluster_file_joins_its_cluster(running, tmp_path, name):
    shutil.copy(ROOT / "cluster" / name, tmp_path / "ray_bootstrap_config.yaml")
    assert [cluster_address(asked) for asked in (None, "local")] == [running, None]


def test_the_users_own_exceptions_to_a_proxy_are_kept(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": ".example"})
    assert set(bypassing_proxies().values()) == {".example,127.0.0.1,localhost,::1"}
    os.environ["no_proxy"] = "*"
    assert set(bypassing_proxies().values()) == {"*"}


@pytest.mark.slow
def test_a_dashboard_on_loopback_is_asked_directly(tmp_path):
    asked = []

    class Dashboard(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(500)

    with (
        recording_proxy() as (variables, requests),
        quiet_environment(**variables) as environment,
        http.server.HTTPServer(("127.0.0.1", 0), Dashboard) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        done = run("tune", "--space", space_file(tmp_path), "--address", address, status=2, env=environment)
        server.shutdown()
    assert "No Ray dashboard answers" in done.stderr and asked and not requests
