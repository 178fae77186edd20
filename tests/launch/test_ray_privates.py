"""Fails when Ray changes what launch/ray_privates.py and the address file rely on."""

import inspect
import os
import re
import subprocess
import sys
from unittest import mock

from raydebias.launch.addresses import address_file
from raydebias.launch.ray_privates import no_metadata_requests, reread_variables
from tests.helpers import ROOT

VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


def test_no_other_file_reaches_into_ray_or_torch():
    files = (path for path in (ROOT / "raydebias").rglob("*.py") if path.name != "ray_privates.py")
    assert not [path for path in files if re.search(r"\b(ray|torch|optuna)[\w.]*(\.| import )_[a-z]", path.read_text())]


def test_the_dashboard_still_starts_there_and_heeds_a_cluster_file(tmp_path):
    from ray._common.usage import usage_lib
    from ray._private import node, services

    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
    (stub := tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as ask:
        assert usage_lib.get_cluster_config_to_report(str(stub)).cloud_provider == "local" and not ask.called
    with no_metadata_requests(tmp_path, dashboard=False):
        assert services.start_api_server() == (None, None)


def test_the_variables_mean_the_same_before_and_after_rays_import():
    from ray._private import ray_constants

    names = "c.ENABLE_RAY_CLUSTER, c.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    command = [sys.executable, "-c", f"from ray._private import ray_constants as c; print(({names}))"]
    with reread_variables(VARIABLES):
        patched = eval(names, {"c": ray_constants})
    assert (
        subprocess.check_output(command, env=os.environ | VARIABLES, text=True) == f"{patched}\n" == "(False, False)\n"
    )


def test_ray_start_leaves_its_address_where_it_is_looked_for(monkeypatch):
    from ray._common.utils import get_ray_address_file

    for variable in ("UNSET", "TMPDIR", "RAY_TMPDIR"):
        monkeypatch.setenv(variable, f"/{variable}")
        assert str(address_file()) == get_ray_address_file(None)


def test_the_monitors_still_start_there():
    from ray._private.node import Node

    assert "self.start_monitor()" in inspect.getsource(Node.start_head_processes)
    assert "self.start_log_monitor()" in inspect.getsource(Node.start_ray_processes)


def test_tune_still_keeps_its_idle_actor_by_that_switch():
    from ray.tune.execution import tune_controller
    from ray.tune.utils.object_cache import _ObjectCache

    source = inspect.getsource(tune_controller)
    assert "self._actor_cache = _ObjectCache(may_keep_one=True)" in source and "self._tune_controller = " in source
    assert _ObjectCache()._may_keep_one
