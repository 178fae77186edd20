"""Every use of Ray's private parts. tests/launch/test_ray_privates.py fails when Ray changes one."""

import contextlib
import io
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raydebias.launch.addresses import variables_set


@contextlib.contextmanager
def no_metadata_requests(scratch: Path, dashboard: bool) -> Iterator[None]:
    """Ray's dashboard process asks cloud metadata addresses where it is, unless its home has a cluster file.

    It starts even with `include_dashboard=False`, and no setting stops the requests.
    """
    from ray._private import services

    start = services.start_api_server

    def start_with_stub(*arguments: Any, **options: Any) -> Any:
        if not dashboard:
            return None, None
        home = scratch / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
        (home / ".ray").symlink_to(Path.home() / ".ray")
        with variables_set({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            return start(*arguments, **options)

    with _replaced(services, "start_api_server", start_with_stub):
        yield


@contextlib.contextmanager
def no_monitors() -> Iterator[None]:
    """A private Ray neither scales nor sends logs to the driver, and these two processes take a second to start."""
    from ray._private.node import Node

    with _replaced(Node, "start_monitor", lambda node: None), _replaced(Node, "start_log_monitor", lambda node: None):
        yield


@contextlib.contextmanager
def reread_variables(variables: dict[str, str]) -> Iterator[None]:
    """Ray reads these two variables once, so a program that has imported it already needs its copies changed."""
    constants = sys.modules.get("ray._private.ray_constants")
    if constants is None:
        yield
        return
    with (
        _replaced(constants, "ENABLE_RAY_CLUSTER", variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "1"),
        _replaced(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", variables["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "1"),
    ):
        yield


def keep_idle_actor(controller: Any, keep: bool) -> None:
    """Tune would always keep one for its next trial, on resources that may now be another search's share."""
    controller._tune_controller._actor_cache._may_keep_one = keep


def checked_cluster(file: Path) -> dict[str, Any]:
    """With Ray's defaults filled in. It raises what `ray up` would, and contacts nothing."""
    from ray.autoscaler._private.commands import yaml
    from ray.autoscaler._private.util import prepare_config, validate_config

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):  # It warns about Docker.
        prepared = prepare_config(yaml.safe_load(file.read_text(encoding="utf-8")))
        validate_config(prepared)
    return prepared


@contextlib.contextmanager
def _replaced(module: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
