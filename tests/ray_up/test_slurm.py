"""cluster/slurm.sbatch under Debian's Slurm: a controller, and two nodes that share a folder with it."""

import contextlib

import pytest

from raydebias import Output
from tests.helpers import space_file, wait_for
from tests.launch.clusters import titled
from tests.ray_up.hosts import HOME, Host, switch
from tests.ray_up.site import clone

pytestmark = pytest.mark.ray_up
CONFIGURATION = """
ClusterName=rehearsal
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/tmp/slurmctld
SlurmdSpoolDir=/tmp/slurmd
SlurmctldLogFile=/tmp/slurm.log
SlurmdLogFile=/tmp/slurm.log
NodeName=first,second CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def hosts(tmp_path):
    with switch() as switch_pid, contextlib.ExitStack() as booted:
        hosts = [Host(name, tmp_path / name, switch_pid, "") for name in ("head", "first", "second")]
        for host in hosts:
            clone(host.home / "clone")
            host.has_packages("own", f"{HOME}/clone")
            (host.home / "slurm.conf").write_text(CONFIGURATION)
            booted.callback(host.end)
            host.boot()
            host.run("sudo cp slurm.conf /etc/slurm && echo CgroupPlugin=cgroup/v1 | sudo tee /etc/slurm/cgroup.conf")
            host.run("sudo install -d -o munge /run/munge && sudo -u munge munged --force")
            host.run("sudo slurmctld" if host.name == "head" else "sudo slurmd")
        yield hosts


def test_a_search_over_two_nodes_goes_back_into_the_queue_and_finishes(hosts, tmp_path):
    head, *nodes = hosts
    shared = tmp_path / "shared"
    space_file(shared, train={"epochs": 10, "min_steps": 200}, search={"trials": 12, "batch": 1, "concurrency": "auto"})
    submit = f"cd /mnt/shared && sbatch --parsable --nodes=2 {HOME}/clone/cluster/slurm.sbatch --space space.yaml"
    job = head.run(submit).strip()
    output = Output(shared / "runs/space-colored-digits")

    def printed():
        return (shared / f"slurm-{job}.out").read_text()

    def is_queued():
        return head.run("sleep 1; squeue --noheader").strip()

    def ended():
        return [row for row in output.trials if row["state"] != "running"]

    wait_for(lambda: all(titled(node.init.pid, "ray::ResourceTrainable") for node in nodes) or not is_queued())
    wait_for(lambda: ended() or not is_queued())
    before = ended()
    assert before, printed()
    head.run(f"scancel --batch --signal=USR1 {job}")  # As Slurm does before the time limit.
    wait_for(lambda: not is_queued(), 400)
    assert "Interrupted" in printed() and printed().count("Running up to 2 at a time") == 2, printed()
    assert len(ended()) == 12 and all(row in ended() for row in before) and len(output.results) == 1
    for node in nodes:
        assert not titled(node.init.pid, "ray") and not list(node.disk.glob("tmp/ray-*"))
