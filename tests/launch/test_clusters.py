"""Several workers, several nodes, Ray's autoscaler, and AWS as moto mocks it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from ruamel.yaml import YAML

from raydebias import Output
from tests.cli.test_commands import documented_plug_in
from tests.helpers import COMMAND, ROOT, outcomes, run, search, shapes, space_file, started, wait_for, write_rows
from tests.launch.clusters import (
    BIN,
    Gate,
    aws_client,
    family,
    kill,
    mock_aws,
    quiet_environment,
    quiet_port,
    ray_node,
    recording_proxy,
    second_node,
    titled,
)
from tests.launch.test_local_ray import journal_lines

pytestmark = pytest.mark.cluster
LIVE_NODES = "print(json.dumps([node['Resources'] for node in ray.nodes() if node['Alive']]))"
GROUPS = "print(json.dumps([group['state'] for group in ray.util.placement_group_table().values()]))"


def ask_ray(environment, code):
    script = f"import json, ray; ray.init('auto', logging_level=50, log_to_driver=False); {code}"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def head_options(port, dashboard):
    return ["--head", f"--port={port}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={quiet_port()}"]


def test_two_workers_for_each_trial_survive_pruning_and_a_killed_worker(tmp_path):
    space = {
        "methods": {"selecmix": {}},
        "train": {"precision": "fp64", "epochs": 6, "min_steps": 20},
        "search": {"trials": 7, "batch": 1},  # Several workers train no batches of trials.
    }
    alone = search(tmp_path / "alone", **space)
    assert "pruned" in {row["state"] for row in alone.trials}
    out, dashboard = tmp_path / "out", quiet_port()
    words = ["tune", "--space", space_file(tmp_path, **space, resources={"workers": 2}), "--out", out]
    gate = Gate(tmp_path, "trial-1", passes=2)
    with (
        quiet_environment(RAY_API_SERVER_ADDRESS=f"http://127.0.0.1:{dashboard}", **gate.variables) as environment,
        ray_node(environment, *head_options(quiet_port(), dashboard), "--num-cpus=2") as head,
        started([*COMMAND, *words, "--address", "auto"], env=environment) as process,
    ):
        gate.wait_for(1)
        assert list(out.glob("checkpoints/*/trial-1/*.safetensors"))
        kill(titled(head.pid, "ray::RayTrainWorker")[-1:])
        gate.open()
        assert process.wait() == 0, process.stdout.read()
        states = ask_ray(environment, GROUPS)
    assert set(states) == {"REMOVED"} and len(states) >= 3  # The driving actor's, and Ray Train's two.
    assert outcomes(Output(out)) == outcomes(alone)


def test_a_trial_that_always_dies_fails_and_a_workers_full_disk_is_one_message(tmp_path):
    (tmp_path / "bad.py").write_text(
        "import os, raydebias\n"
        "class Dies(raydebias.Method):\n def updates(self, batch): os._exit(1)\n"
        "class Full(raydebias.Method):\n def updates(self, batch): raise OSError(28, os.strerror(28))\n"
    )
    methods = {name: {"method": f"bad.py:{name}"} for name in ("Dies", "Full")}
    done = run(
        "tune", "--space", space_file(tmp_path, methods=methods), "--trials", 1, "--out", tmp_path / "out", status=1
    )
    assert "No space left" in done.stderr and "Traceback" not in done.stderr
    dies, full = Output(tmp_path / "out").trials
    assert (dies["state"], full["state"]) == ("failed", "running") and "died 6 times" in dies["error"]


def test_train_with_two_workers_on_a_private_ray(tmp_path):
    words = ["train", "--method", "meta_mixup", "--set", "data.max_images=500", "--set", "train.precision=fp64"]
    with recording_proxy() as (variables, requests):
        for workers in (1, 2):
            run(*words, "--workers", workers, "--out", tmp_path / str(workers), env=os.environ | variables)
    assert not requests
    assert Output(tmp_path / "1").results == Output(tmp_path / "2").results


def test_a_search_spans_two_nodes_and_survives_losing_one(tmp_path):
    port, out = quiet_port(), tmp_path / "out"
    in_two_batches = {"trials": 8, "batch": 4, "concurrency": "auto"}
    space = space_file(tmp_path, train={"epochs": 6}, search=in_two_batches)
    gate = Gate(tmp_path, "trials-*")
    with (
        quiet_environment(RAYDEBIAS_CACHE=str(tmp_path / "first"), **gate.variables) as environment,
        ray_node(environment, *head_options(port, quiet_port()), "--num-cpus=1"),
        second_node(environment | {"RAYDEBIAS_CACHE": str(tmp_path / "second")}, f"127.0.0.1:{port}") as second,
        started(
            [*COMMAND, "tune", "--space", space, "--out", out, "--address", f"127.0.0.1:{port}"], env=environment
        ) as process,
    ):
        gate.wait_for(2)
        assert len(list(out.glob("tensorboard/*/trial-*"))) == 8
        kill(family(second.pid))
        gate.open()
        assert process.wait() == 0, process.stdout.read()
    assert len(list(tmp_path.glob("second/data/*/inputs.npy"))) == 1
    assert len(trials := Output(out).trials) == 8 and {row["state"] for row in trials} <= {"complete", "pruned"}


def test_two_nodes_share_the_encoding_and_the_second_fetches_no_pixels(tmp_path, pretrained):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, each=250))
    model, port = {"backbone": pretrained, "pretrained": True, "frozen": True, "input_size": 224}, quiet_port()
    sections = {"data": {"source": str(data), "max_images": None, "image_size": 64}, "model": model}
    space = space_file(tmp_path, **sections, search={"trials": 2, "concurrency": "auto"})
    gate = Gate(tmp_path, "trial-*")
    words = ["tune", "--space", space, "--out", tmp_path / "out", "--address", f"127.0.0.1:{port}"]
    first = {"RAYDEBIAS_CACHE": str(tmp_path / "first"), "HF_HUB_CACHE": HF_HUB_CACHE}
    with (
        quiet_environment(**first, **gate.variables) as environment,
        ray_node(environment, *head_options(port, quiet_port()), "--num-cpus=1") as head,
        second_node(environment | {"RAYDEBIAS_CACHE": str(tmp_path / "second")}, f"127.0.0.1:{port}") as second,
        started([*COMMAND, *words], env=environment) as process,
    ):
        wait_for(lambda: all(titled(node.pid, "ray::_Worker.run") for node in (head, second)) or process.poll())
        gate.wait_for(2)
        gate.open()
        assert process.wait() == 0, process.stdout.read()
    assert not list(tmp_path.glob("second/pictures/pixels-*"))
    assert {np.load(path).ndim for path in tmp_path.glob("second/data/*/inputs.npy")} == {2}


FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
NO_QUOTA = f"""
from {FAKE_PROVIDER.replace(".Fake", " import Fake")}

class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        raise RuntimeError("MaxSpotInstanceCountExceeded")
"""
# A short search is then worth a node. `resources.gpus: 1` would refuse the fake GPUs.
IF_NODES_STARTED_AT_ONCE = """
from raydebias.cli.main import main
from raydebias.launch import cluster

cluster.NODE_START_SECONDS = 0
main()
"""


def autoscaling_head(tmp_path, dashboard, module=FAKE_PROVIDER):
    """The variables and options of a head that scales as cluster/aws.yaml does."""
    shipped, port = YAML(typ="safe").load(ROOT / "cluster/aws.yaml"), quiet_port()
    types = {
        "ray.head.default" if name == shipped["head_node_type"] else name: kind | {"node_config": {}}
        for name, kind in shipped["available_node_types"].items()
    }
    provider = {
        "type": "external",
        "module": module,
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    for kind in types.values():
        kind["resources"] |= {"object_store_memory": 100_000_000}
    config = {"available_node_types": types, "head_node_type": "ray.head.default", "provider": provider}
    config |= {"cluster_name": "fake", "max_workers": shipped["max_workers"], "idle_timeout_minutes": 0.1}
    empty = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config |= {f"{name}_commands": [] for name in empty} | {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    (tmp_path / "fake.yaml").write_text(json.dumps(config))
    head_id = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
    fake = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": head_id}
    fake |= {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id, "RAY_NODE_TYPE_NAME": "ray.head.default"}
    return fake, [*head_options(port, dashboard), "--num-cpus=4", f"--autoscaling-config={tmp_path}/fake.yaml"]


def test_a_node_that_cannot_launch_ends_the_wait_with_the_autoscalers_reason(tmp_path):
    """As on KubeRay, RAY_ADDRESS is set, and only the head's labels say what can be added."""
    (tmp_path / "no_quota.py").write_text(NO_QUOTA)
    fake, options = autoscaling_head(tmp_path, quiet_port(), "no_quota.Provider")
    with (
        quiet_environment(PYTHONPATH=str(tmp_path)) as environment,
        ray_node(environment | fake, *options, "--labels=raydebias/one-gpu=4x4cpu-1gpu"),
    ):
        words = [
            "tune",
            "--space",
            space_file(tmp_path, resources={"wait_minutes": 0.3, "gpus": 1}),
            "--out",
            tmp_path / "out",
        ]
        printed = run(*words, status=1, env=environment | {"RAY_ADDRESS": "auto"}).stderr
    assert "1 CPU and 1 GPU" in printed and "MaxSpotInstanceCountExceeded" in printed.partition("Error: No node")[2]


def test_the_autoscaler_grows_from_zero_for_a_command_and_for_a_job(tmp_path):
    fake, options = autoscaling_head(tmp_path, dashboard := quiet_port())
    small = ["--trials", 2, "--set", "data.max_images=300", "--set", "matrix={}", "--set", "search.concurrency=2"]
    with quiet_environment(RAYDEBIAS_OUT=str(tmp_path / "runs")) as environment, ray_node(environment | fake, *options):

        def gpus():
            return sum(node.get("GPU", 0) for node in ask_ray(environment, LIVE_NODES))

        shutil.copy(ROOT / "cluster/aws.yaml", f"{environment['HOME']}/ray_bootstrap_config.yaml")
        assert gpus() == 0
        words = ["tune", "--space", "search_spaces/meta_mixup.yaml", *small]
        short = run(*words, "--out", tmp_path / "short", cwd=ROOT, env=environment)
        assert "No GPU node is asked for" in short.stderr and gpus() == 0
        with started([sys.executable, "-c", IF_NODES_STARTED_AT_ONCE, *words], cwd=ROOT, env=environment) as process:
            printed = process.stdout.read()
            assert process.wait() == 0, printed
        assert "Waiting for the autoscaler" in printed and "1 GPU" in printed
        assert len(Output(tmp_path / "runs/meta_mixup-colored-digits").results) == 12
        wait_for(lambda: gpus() == 0)

        (laptop := tmp_path / "laptop").mkdir()
        space = space_file(laptop, methods=documented_plug_in(laptop))
        words = ["tune", "--space", space, "--address", f"http://127.0.0.1:{dashboard}"]
        with started([*COMMAND, *words], env=environment) as first:
            job = next(line for line in first.stdout if "Following job" in line).split()[2]
        again = run(*words, env=environment)
        assert job in again.stderr and "Results:" in again.stderr
        assert len(Output(tmp_path / "runs/space-colored-digits").trials) == 3
        assert "train.lr" in run(*words, "--set", "train.lr=-1", status=2, env=environment).stderr


def test_a_running_cluster_gets_work_only_as_a_job_and_no_proxy_sees_either(tmp_path):
    dashboard = quiet_port()
    words = ["tune", "--space", space_file(tmp_path), "--trials", 1, "--out"]
    with (
        recording_proxy() as (variables, requests),
        quiet_environment() as environment,
        ray_node(environment, *head_options(quiet_port(), dashboard), "--num-cpus=1"),
    ):
        alone = run(*words, tmp_path / "alone", env=environment | variables)
        assert "is not used" in alone.stderr and ask_ray(environment, GROUPS) == []
        job = run(*words, tmp_path / "job", "--address", f"http://127.0.0.1:{dashboard}", env=environment | variables)
        assert "Joining the Ray cluster" in job.stderr and not requests
    assert outcomes(Output(tmp_path / "job")) == outcomes(Output(tmp_path / "alone"))


def test_two_people_share_a_cluster_and_list_follow_stop_and_resume_their_jobs(tmp_path):
    """Ana's search would hold both cores for hours."""
    address = f"--address=http://127.0.0.1:{(dashboard := quiet_port())}"
    words = ["tune", "--space", space_file(tmp_path, search={"concurrency": "auto", "batch": 1, "grace": 1}), address]
    endless = [*words, "--set", "train.epochs=100000"]
    usual = tmp_path / "team/space-colored-digits"
    with (
        quiet_environment(RAYDEBIAS_OUT=str(usual.parent), RAYDEBIAS_CACHE=str(tmp_path / "cache")) as environment,
        ray_node(environment, *head_options(quiet_port(), dashboard), "--num-cpus=2", "--labels=raydebias-price=36"),
    ):
        ana, ben = (environment | {"RAYDEBIAS_USER": name} for name in ("ana", "ben"))
        with started([*COMMAND, *endless], env=ana) as first:
            job = next(line for line in first.stdout if "Following job" in line).split()[2].rstrip(".")
            wait_for(lambda: len(list(usual.glob("checkpoints/*/trial-*/*.safetensors"))) == 2)
            first.send_signal(signal.SIGINT)
            assert f"still running on the cluster. To end it: raydebias stop {job}" in first.stdout.read()
        done = run(*words, "--budget", 100, env=ben)
        assert f"Results: {usual}-ben/results.csv" in done.stderr and "node-hours, $" in done.stderr
        _, _, hers, his = run("searches", address, env=ben).stdout.splitlines()
        assert (hers.split()[1], hers.split()[4], his.split()[1], his.split()[4]) == (
            "ana",
            "running",
            "ben",
            "finished",
        )
        assert "has stopped" in run("stop", job, address, env=ben).stdout
        assert f"{usual}: stopped" in run("logs", usual.name, address, env=ben).stdout
    assert [row["state"] for row in Output(usual).trials] == ["running"] * 2
    assert len(Output(f"{usual}-ben").results) == 1


def test_a_search_in_a_bucket_resumes_from_another_machine(tmp_path):
    space = {"train": {"min_steps": 100}, "search": {"trials": 6}}
    words = ["tune", "--space", space_file(tmp_path, **space), "--out", "s3://results/study"]
    with mock_aws() as aws:
        bucket = aws_client("s3", aws)
        bucket.create_bucket(Bucket="results", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})

        def machine(name):
            (tmp_path / name).mkdir()
            return {
                "cwd": tmp_path / name,
                "env": os.environ | aws | {"RAYDEBIAS_CACHE": str(tmp_path / name / "cache")},
            }

        with started([*COMMAND, *words], **machine("first")) as process:
            wait_for(lambda: any(journal_lines(out) > 20 for out in tmp_path.glob("first/cache/mirrors/*")))
            process.send_signal(signal.SIGKILL)
        assert "erm" in run("status", "s3://results/study", **machine("laptop")).stdout
        run(*words, **machine("second"))
        for item in (item for item in bucket.list_objects_v2(Bucket="results")["Contents"] if item["Size"]):
            (tmp_path / item["Key"]).parent.mkdir(parents=True, exist_ok=True)
            bucket.download_file("results", item["Key"], tmp_path / item["Key"])
    assert outcomes(Output(tmp_path / "study")) == outcomes(search(tmp_path / "local", **space))
    assert len(list(tmp_path.glob("study/tensorboard/erm/trial-?"))) == 6 and (tmp_path / "study/report.html").exists()


def test_ray_up_and_down(tmp_path):
    # moto hands out public-looking addresses, so these only record what they would have sent.
    for name in ("ssh", "rsync"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/sent\n')
        (tmp_path / name).chmod(0o755)
    with mock_aws() as aws, quiet_environment(**aws, PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}") as environment:
        values = {"Bucket": "results", "SshFrom": "203.0.113.7/32"}
        aws_client("cloudformation", aws).create_stack(
            StackName="raydebias",
            TemplateBody=(ROOT / "cluster/aws-setup.yaml").read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        ec2 = aws_client("ec2", aws)
        other = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
        public = ec2.create_subnet(VpcId=other, CidrBlock="10.9.0.0/24", AvailabilityZone="us-west-2d")["Subnet"]
        ec2.modify_subnet_attribute(SubnetId=public["SubnetId"], MapPublicIpOnLaunch={"Value": True})
        (stack,) = aws_client("cloudformation", aws).describe_stacks()["Stacks"]
        ids = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
        for subnet in ids["Subnets"].split(", "):  # moto leaves this property out.
            ec2.modify_subnet_attribute(SubnetId=subnet, MapPublicIpOnLaunch={"Value": True})
        text = (ROOT / "cluster/aws.yaml").read_text().replace("YOUR-SECURITY-GROUP", ids["SecurityGroup"])
        (tmp_path / "aws.yaml").write_text(text.replace("YOUR-SUBNETS", ids["Subnets"]))

        def ray(command):
            done = subprocess.run(
                [BIN / "ray", command, "-y", tmp_path / "aws.yaml"],
                cwd=ROOT,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return [node for group in ec2.describe_instances()["Reservations"] for node in group["Instances"]]

        (head,) = ray("up")
        assert head["State"]["Name"] == "running" and head["IamInstanceProfile"]["Arn"].endswith("/raydebias-head")
        (firewall,) = ec2.describe_security_groups(GroupIds=[head["SecurityGroups"][0]["GroupId"]])["SecurityGroups"]
        assert [place["CidrIp"] for rule in firewall["IpPermissions"] for place in rule["IpRanges"]] == [
            values["SshFrom"]
        ]
        assert head["SubnetId"] in ids["Subnets"] and firewall["GroupId"] == ids["SecurityGroup"]
        assert not [group for group in ec2.describe_security_groups()["SecurityGroups"] if "ray-" in group["GroupName"]]
        sent = (tmp_path / "sent").read_text()
        assert all(part in sent for part in ("RAYDEBIAS_OUT=s3://", "RAY_AUTH_MODE", "--dashboard-host=127.0.0.1"))
        assert [node["State"]["Name"] for node in ray("down")] == ["terminated"]
