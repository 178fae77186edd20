"""Holds a process before it opens a certain file, for as long as a gate's file exists. See `Gate` in clusters.py."""

import fnmatch
import itertools
import os
import sys
import time

GATE = os.environ["TEST_GATE"]
PATTERN = os.environ["TEST_GATE_PATTERN"]
PASSES = int(os.environ["TEST_GATE_PASSES"])
arrivals = itertools.count()


def wait_at_gate(event, arguments):
    if event == "open" and fnmatch.fnmatch(str(arguments[0]), PATTERN) and next(arrivals) >= PASSES:
        os.makedirs(f"{GATE}-holds-{os.getpid()}", exist_ok=True)  # noqa: PTH103
        while os.access(GATE, os.F_OK):
            time.sleep(0.02)


sys.addaudithook(wait_at_gate)
