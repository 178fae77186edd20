import socket
from types import SimpleNamespace

import pytest

from raydebias.launch import idle_head
from raydebias.store.cache import using_the_cache


@pytest.mark.parametrize(
    ("minutes", "busy_until", "ends"), [(60, 0, 3630), (60, 7200, 10830), ("1h", 0, 3630), (0, 0, None)]
)
def test_the_head_powers_off_only_after_the_whole_idle_time(minutes, busy_until, ends, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(f"provider: {{head_idle_minutes: {minutes}}}")
    clock, commands = SimpleNamespace(now=0), {}

    def sleep(seconds):
        clock.now += seconds
        if clock.now > 10**4 * 2:
            raise TimeoutError

    monkeypatch.setattr(idle_head, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(idle_head, "is_busy", lambda: clock.now <= busy_until)
    monkeypatch.setattr(
        idle_head, "subprocess", SimpleNamespace(run=lambda words, check: commands.update({clock.now: words}))
    )
    if ends:
        idle_head.main()
    else:
        with pytest.raises(TimeoutError):
            idle_head.main()
    assert commands == ({ends: ["sudo", "shutdown", "-h", "now"]} if ends else {})


def test_a_command_another_machines_link_or_other_work_keeps_it_up(monkeypatch):
    monkeypatch.setattr(idle_head.psutil, "cpu_percent", lambda: 0)
    command = ["/home/me/raydebias/venv/bin/python", "-m", "ray.dashboard"]
    monkeypatch.setattr(idle_head.psutil, "process_iter", lambda _: [SimpleNamespace(info={"cmdline": command})])
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(idle_head, "PORTS", (server.getsockname()[1],))
        with socket.create_connection(server.getsockname()):  # As the head's own Ray.
            assert not idle_head.is_busy()
        with socket.create_connection(server.getsockname(), source_address=("127.0.0.2", 0)):
            assert idle_head.is_busy()
    with using_the_cache():
        assert idle_head.is_busy()
    command[2] = "raydebias"
    assert idle_head.is_busy()
    command.clear()
    monkeypatch.setattr(idle_head.psutil, "cpu_percent", lambda: 100)
    assert idle_head.is_busy()
