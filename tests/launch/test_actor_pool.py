import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
SCRIPT = """
import os, sys, time
from pathlib import Path
from raydebias import InputError
from raydebias.config.sections import Resources
from raydebias.launch.cluster import Cluster

def work(number, hardware):
    if number < 0:
        raise InputError("a chunk's own fault")
    if number == 5 and not (died := Path(FOLDER, "died")).exists():
        died.touch()
        os._exit(1)
    time.sleep(0.05)
    return number, os.getpid()

FOLDER = sys.argv[1]
with Cluster("local", Resources(gpus=0)) as cluster:
    numbers, processes = zip(*cluster.map(work, range(60), seconds=100))
    assert sorted(numbers) == [*range(60)] and os.getpid() not in processes and len(set(processes)) > 1
    assert [*cluster.map(work, [1], seconds=1)] == [(1, os.getpid())]
    [*cluster.map(work, [1, -1], seconds=100)]
"""


def test_chunks_are_shared_out_and_outlive_an_actor(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.stderr.endswith("raydebias.errors.InputError: a chunk's own fault\n") and (tmp_path / "died").exists()
