"""Which nodes a request launches, according to Ray's own scheduler."""

import functools
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from raydebias.config.sections import Resources
from raydebias.launch import capacity
from raydebias.launch.actor_pool import ACTORS_ON_A_GPU
from raydebias.launch.capacity import NODE_START_SECONDS, Capacity, Nodes, worth_asking
from raydebias.launch.cluster import Cluster
from raydebias.search import driver
from tests.helpers import ROOT
from tests.launch.test_cluster_files import read

HEAD = Nodes(4, 0)
every_file = pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "kuberay.yaml"])


@pytest.fixture
def kinds(name, monkeypatch):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    monkeypatch.chdir(ROOT)
    config = read(name)
    if name == "kuberay.yaml":
        config["metadata"]["namespace"] = "default"
        config = _derive_autoscaling_config_from_ray_cr(config)
    found = AutoscalingConfig(config, skip_content_hash=True).get_node_type_configs()
    return {name: kind for name, kind in found.items() if kind.resources.get("GPU")}


def idle(kinds):
    workers = [Nodes(kind.resources["CPU"], kind.resources["GPU"], kind.max_worker_nodes) for kind in kinds.values()]
    return Capacity([HEAD], [HEAD, *workers])


def launched(kinds, count, gpus, selector, groups=0):
    """How many nodes of each number of GPUs. The requests are for actors, or for each of so many placement groups."""
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import GangResourceRequest
    from ray.core.generated.common_pb2 import LABEL_OPERATOR_NOT_IN

    rules = [
        (key, LABEL_OPERATOR_NOT_IN, re.fullmatch(r"!in\((.*)\)", rule)[1].split(",")) for key, rule in selector.items()
    ]
    each = [ResourceRequestUtil.make({"CPU": 1, "GPU": gpus}, label_selectors=[rules] if rules else None)] * count
    asked = {"resource_requests": ResourceRequestUtil.group_by_count(each)}
    if groups:
        asked = {"gang_resource_requests": [GangResourceRequest(requests=each)] * groups}
    reply = ResourceDemandScheduler().schedule(SchedulingRequest(True, kinds, **asked))
    assert not reply.infeasible_resource_requests and not reply.infeasible_gang_resource_requests
    return Counter({kinds[launch.instance_type].resources["GPU"]: launch.count for launch in reply.to_launch})


@every_file
def test_encoding_never_needs_the_large_node(kinds):
    share = 1 / ACTORS_ON_A_GPU
    assert 4 in launched(kinds, 16, share, {})  # Left to itself, Ray takes that one.
    for starts in (0.01, 1, 2, 3, 4, 1000):
        gpus, selector = idle(kinds).for_encoding(starts * NODE_START_SECONDS)
        assert launched(kinds, gpus * ACTORS_ON_A_GPU, share, selector) == {1: min(max(starts, 1), 4)}


@every_file
@pytest.mark.parametrize(("workers", "needs_large"), [(2, False), (4, False), (5, True), (12, True)])
def test_a_group_of_workers_gets_the_large_node_only_if_the_small_ones_cannot_hold_it(kinds, workers, needs_large):
    selector = idle(kinds).small_nodes(workers, cpus=1, gpus=1)
    assert (4 in launched(kinds, workers, 1, selector, groups=1)) == needs_large


@every_file
def test_trials_fill_the_small_nodes_first(kinds):
    for trials in range(1, 13):
        nodes = launched(kinds, 1, 1, {}, groups=trials)
        assert nodes[1] == min(trials, 4) and (4 in nodes) == (trials > 4)


@every_file
def test_encoding_passes_the_large_node_over_until_one_is_up(kinds):
    small, large = (Capacity([HEAD, node], idle(kinds).scalable) for node in (Nodes(4, 1), Nodes(48, 4)))
    assert small.for_encoding(10**6) == idle(kinds).for_encoding(10**6)
    assert large.for_encoding(1) == (4, {})


@every_file
def test_a_large_node_that_is_up_is_used(kinds):
    assert Capacity([HEAD, Nodes(48, 4)], idle(kinds).scalable).small_nodes(4, cpus=1, gpus=1) == {}


@pytest.mark.parametrize(("starts", "live", "slots"), [(0, 0, 1), (1.9, 0, 1), (3, 0, 3), (0, 4, 4), (100, 0, 12)])
def test_no_slot_is_added_for_less_work_than_its_start(starts, live, slots):
    assert worth_asking(starts * NODE_START_SECONDS, live, most=12) == slots


@pytest.mark.parametrize(
    ("asked", "began_on", "seconds", "gpus"),
    [
        ("auto", None, 60, 0),
        ("auto", None, 3600, 1),
        (1, None, 60, 1),
        ("auto", "NVIDIA L4", 60, 1),
        ("auto", "CPU (AVX2)", 3600, 0),
    ],
)
def test_short_work_stays_on_the_head_and_a_resumed_search_on_its_device(asked, began_on, seconds, gpus, monkeypatch):
    monkeypatch.setattr(Cluster, "private", False)
    monkeypatch.setattr(Cluster, "connect", lambda self: None)
    monkeypatch.setattr(capacity, "joined_cluster", lambda: Capacity([HEAD], [HEAD, Nodes(4, 1, 8)]))
    monkeypatch.setattr(driver, "seconds_on_cpus", lambda prepared, slots: seconds)
    with Cluster(None, Resources(gpus=asked)) as cluster:
        cluster.expect(functools.partial(driver._seconds_on_cpus, None, SimpleNamespace(hardware=began_on)))
        assert (cluster.per_trial.gpus, cluster.per_trial.slots) == (gpus, 8 if gpus else HEAD.cpus)


@pytest.mark.parametrize(("live", "searches"), [(12, 1), (12, 5), (3, 2), (1, 2), (2, 5)])
def test_searches_share_the_live_slots_and_none_keeps_them_by_asking_for_more(live, searches):
    from raydebias.launch.sharing import TURN_SECONDS, share_of

    def turns(most):
        return [
            [share_of(live, most, at, searches, turn * TURN_SECONDS) for at in range(searches)]
            for turn in range(searches)
        ]

    assert all(sum(shares) == live and max(shares) - min(shares) <= 1 for shares in turns(live))
    assert all(map(any, zip(*turns(live), strict=True)))
    # Nodes that never come. Each search has a turn in which the others leave it a live slot.
    growing = turns(100)
    assert all(any(shares[at] and sum(shares) - shares[at] < live for shares in growing) for at in range(searches))
    assert all(max(shares) >= 100 // searches for shares in growing)
