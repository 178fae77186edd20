"""Tables and progress, as a pipe and a terminal get them."""

import logging
import time

import pytest

from raydebias.cli.display import showing_progress
from raydebias.cli.printing import print_table
from raydebias.progress import Meter, Progress, advance, log

MARKUP = "[bold]a[/] :cat: [/x]"


@pytest.fixture(autouse=True)
def narrow_pipe(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "40")
    yield
    log.propagate = True
    log.setLevel(logging.NOTSET)


def test_a_table_is_plain_and_whole(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "word " * 60 + "end"
    print_table([["class", MARKUP], ["猫", long], ["dog", ""]])
    header, rule, *rows = capsys.readouterr().out.splitlines()
    assert header == f"class  {MARKUP}"
    assert set(rule) == {"-", " "}
    assert rows == [f"猫     {long}", "dog"]


def test_piped_progress_is_plain_lines_with_the_time_left(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    with showing_progress():
        log.info(MARKUP * 5)
        for task in ("Reading", "Encoding"):
            meter = Meter(task, 4)
            for seconds in (60, 1, 119, 60):
                now[0] += seconds
                meter.add(1)
    expected = [MARKUP * 5]
    for task in ("Reading", "Encoding"):
        expected += [f"{task}: 1/4", f"{task}: 3/4, about 1m00s left", f"{task}: 4/4"]
    assert capsys.readouterr().err.splitlines() == expected


def test_a_quick_task_is_never_shown(capsys):
    with showing_progress():
        Meter("Reading", 1, quiet_seconds=3600).add(1)
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_a_bar_with_the_tasks_own_forecast(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with showing_progress():
        advance(Progress("Searching", 1, 2, MARKUP, seconds_left=61))
    shown = capsys.readouterr().err
    assert f"Searching: 1/2, about 1m01s left, {MARKUP}" in shown
    assert "━" in shown
