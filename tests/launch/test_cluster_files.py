"""What Ray's schema does not check."""

import os
import subprocess
import tomllib

import pytest
from ruamel.yaml import YAML

from raydebias import InputError
from raydebias.config.sections import Resources
from raydebias.launch.capacity import Capacity, Nodes, labelled_workers, launcher_workers
from tests.helpers import ROOT

(PIN,) = (
    line.partition("==")[2]
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    if line.startswith("ray[")
)


def read(name):
    return YAML(typ="safe").load(ROOT / "cluster" / name)


def workers_of(config):
    return [kind for name, kind in config["available_node_types"].items() if name != config["head_node_type"]]


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_launcher_file_is_valid_and_bounded(name, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    validate_config(prepare_config(config := read(name)))
    workers = workers_of(config)
    assert all(kind["min_workers"] == 0 for kind in workers)  # An idle cluster pays for no GPU.
    assert config["max_workers"] == sum(kind["max_workers"] for kind in workers)
    assert all("spot" in str(kind["node_config"]).lower() for kind in workers)
    assert "spot" not in str(config["available_node_types"]["head"]).lower()
    assert config["provider"]["cache_stopped_nodes"] is False and config["auth_mode"] == "token"
    assert f"=={PIN}'" in " ".join(config["setup_commands"]) and "0.0.0.0" not in str(config)
    gpus = sum(kind["max_workers"] * kind["resources"]["GPU"] for kind in workers)
    assert Capacity([], launcher_workers(ROOT / "cluster" / name)).per_trial(Resources()).slots == gpus > 0
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_own_machines_are_set_up_as_awss_are(monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    machines, aws = read("machines.yaml"), read("aws.yaml")
    validate_config(prepare_config(machines))
    shared = [
        "auth_mode",
        "file_mounts",
        "rsync_exclude",
        "setup_commands",
        "head_setup_commands",
        "worker_setup_commands",
    ]
    assert "dicom,heic" in aws["setup_commands"][1] and "dicom,heic" in (ROOT / "cluster/Dockerfile").read_text()
    assert {key: machines[key] for key in shared} == {key: aws[key] for key in shared}
    assert "--dashboard-host=127.0.0.1" in machines["head_start_ray_commands"][-1]


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_the_stated_quota_is_what_the_caps_need(name):
    cores = sum(kind["max_workers"] * kind["resources"]["CPU"] for kind in workers_of(read(name)))
    for path in (ROOT / "cluster" / name, ROOT / "docs/clusters.md"):
        assert f" {cores} " in path.read_text()


def test_karpenter_may_not_evict_the_head():
    head = read("kuberay.yaml")["spec"]["headGroupSpec"]["template"]
    assert head["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"


def test_aws_node_configs_are_what_ec2_takes():
    import botocore.session
    from botocore.validate import validate_parameters
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    shape = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in read("aws.yaml")["available_node_types"].values():
        node = kind["node_config"]
        assert node["SecurityGroupIds"] and node.pop("SubnetIds")  # Ray tries the subnets in turn.
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, shape)
        facts = INSTANCE_TYPES[node["InstanceType"]]
        gpus = sum(card["Count"] for card in facts.get("GpuInfo", {}).get("Gpus", []))
        assert (kind["resources"]["CPU"], kind["resources"].get("GPU", 0)) == (facts["VCpuInfo"]["DefaultVCpus"], gpus)


def test_gcp_workers_have_an_account_and_their_machines_cores():
    for kind in workers_of(read("gcp.yaml")):
        node = kind["node_config"]
        assert node["machineType"] == f"g2-standard-{kind['resources']['CPU']}"
        assert node["serviceAccounts"][0]["email"].partition("@")[0] in (ROOT / "cluster/gcp-setup.sh").read_text()


def test_rays_autoscaler_understands_the_kuberay_file():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster = read("kuberay.yaml")
    cluster["metadata"]["namespace"] = "default"
    head, *workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    caps = [Nodes(kind["resources"]["CPU"], kind["resources"]["GPU"], kind["max_workers"]) for kind in workers]
    assert labelled_workers(head["labels"]) == caps
    assert not head["resources"].get("GPU")
    assert all(kind["min_workers"] == 0 and kind["resources"]["GPU"] for kind in workers)
    assert cluster["spec"]["rayVersion"] == PIN and f"ray:{PIN}-" in (ROOT / "cluster/Dockerfile").read_text()


def test_capacity_counts_what_the_autoscaler_can_add():
    cluster = Capacity([Nodes(4, 0)], [Nodes(4, 0), Nodes(4, 1, 4), Nodes(48, 4, 2)])
    resources = cluster.per_trial(Resources())
    assert (resources.gpus, resources.slots, resources.device) == (1, 12, "auto")
    assert [cluster.per_trial(Resources(**keys)).slots for keys in ({"gpus": 0.25}, {"workers": 4})] == [48, 3]
    with pytest.raises(InputError, match="never hold more than 12"):
        cluster.per_trial(Resources(workers=13))


def test_a_label_that_cannot_be_read_is_named():
    with pytest.raises(InputError, match="raydebias/big is '4 GPUs'"):
        labelled_workers({"raydebias/big": "4 GPUs", "zone": "a"})


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_set_up_outlasts_the_first_boots_apt(name, tmp_path):
    locked = f'echo "$@" >> {tmp_path}/calls; [ $(wc -l < {tmp_path}/calls) -gt 3 ]'
    for program, text in {"sudo": 'exec "$@"', "sleep": "", "apt-get": locked}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / program).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-c", read(name)["setup_commands"][0]], env=environment, check=True)
    assert [call.split()[-1] for call in (tmp_path / "calls").read_text().splitlines()] == [
        *["update"] * 4,
        "python3-venv",
    ]


def test_the_buckets_lifecycle_is_one_that_s3_takes_and_expires_no_study():
    """moto drops a stack's lifecycle rules, so they are checked against S3's own schema."""
    import botocore.session
    from botocore.validate import validate_parameters

    lifecycle = read("aws-setup.yaml")["Resources"]["Results"]["Properties"]["LifecycleConfiguration"]
    s3 = botocore.session.get_session().get_service_model("s3")
    validate_parameters(lifecycle, s3.shape_for("BucketLifecycleConfiguration"))
    enabled = [rule for rule in lifecycle["Rules"] if rule["Status"] == "Enabled"]
    assert any("AbortIncompleteMultipartUpload" in rule for rule in enabled)
    assert not any("Expiration" in rule for rule in enabled)


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_the_heads_watch_is_listed_once_for_a_restart(name, tmp_path):
    script = 'if [ "$1" = -l ]; then cat "$0.list"; else cat > "$0.new"; mv "$0.new" "$0.list"; fi'
    (tmp_path / "crontab").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "crontab").chmod(0o755)
    (tmp_path / "crontab.list").write_text("@daily mine\n")
    for _ in range(2):
        command = read(name)["head_start_ray_commands"][-1]
        subprocess.run(["bash", "-c", command], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
    mine, ours = (tmp_path / "crontab.list").read_text().splitlines()
    assert mine == "@daily mine" and ours.startswith("@reboot /") and ours.endswith(" -m raydebias.launch.idle_head")
