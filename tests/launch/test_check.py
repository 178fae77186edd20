"""`raydebias check`, against faults that are planted in moto."""

import shutil
from pathlib import Path

import boto3
import pytest
from moto import mock_aws
from moto.servicequotas.models import ServiceQuotasBackend

from raydebias.launch import check
from raydebias.launch.cluster_file import ClusterFile
from tests.helpers import ROOT, cli

PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"


class Account:
    """With the stack deployed. moto has neither EC2's quotas nor Amazon's image, so those are added."""

    def __init__(self, folder):
        self.file = folder / "aws.yaml"
        self.quotas = {"L-1216C47A": 32, "L-3819A6DF": 112, "L-DB2E81BA": 8}
        self.ec2 = boto3.client("ec2", "us-west-2")
        self.ids = self.deploy("raydebias", "results")
        self.image = self.ec2.describe_images()["Images"][0]["ImageId"]
        boto3.client("ssm", "us-west-2").put_parameter(Name="/image", Value=self.image, Type="String")
        self.edits = {"YOUR-BUCKET": "results", PARAMETER: "/image"}
        self.edits |= {"YOUR-SECURITY-GROUP": self.ids["SecurityGroup"], "YOUR-SUBNETS": self.ids["Subnets"]}

    def deploy(self, name, bucket):
        stacks = boto3.client("cloudformation", "us-west-2")
        values = {"Bucket": bucket, "SshFrom": "203.0.113.7/32"}
        stacks.create_stack(
            StackName=name,
            TemplateBody=(ROOT / "cluster/aws-setup.yaml").read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        for role in ("head", "worker"):  # moto leaves a role's ManagedPolicyArns out.
            policy = f"arn:aws:iam::123456789012:policy/{name}-results"
            boto3.client("iam").attach_role_policy(RoleName=f"{name}-{role}", PolicyArn=policy)
        (stack,) = stacks.describe_stacks(StackName=name)["Stacks"]
        return {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}

    def check(self, edits=None):
        text = (ROOT / "cluster/aws.yaml").read_text()
        for old, new in (self.edits | (edits or {})).items():
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)
        return cli("check", self.file)


@pytest.fixture(autouse=True)
def in_the_clone(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda program: f"/usr/bin/{program}")


@pytest.fixture
def account(tmp_path, monkeypatch):
    def quota(self, service_code, quota_code):
        return {"Value": made.quotas[quota_code]}

    monkeypatch.setattr(ServiceQuotasBackend, "get_service_quota", quota)
    with mock_aws():
        made = Account(tmp_path)
        yield made


def lines(result, kind):
    return [line for line in result.stdout.splitlines() if line.startswith(kind)]


def test_a_ready_account_passes_and_is_only_read(account, monkeypatch):
    from botocore.client import BaseClient

    calls, call = [], BaseClient._make_api_call
    monkeypatch.setattr(
        BaseClient, "_make_api_call", lambda self, name, keys: calls.append(name) or call(self, name, keys)
    )
    result = account.check()
    assert result.exit_code == 0 and len(lines(result, "OK")) == 8 and not lines(result, "Not"), result.output
    assert f"At most ${0.23 + 4 * 0.83 + 2 * 4.63:.2f} an hour" in result.stdout and "2025-11" in result.stdout
    assert all(name.startswith(("Get", "Describe", "List", "Head")) for name in calls)
    assert f"${0.23 + 2 * 4.63 + 0.83:.2f}" in account.check({"max_workers: 6": "max_workers: 3"}).stdout


def test_each_planted_fault_is_the_one_that_is_named(account):
    other = account.deploy("other", "other-results")
    planted = [
        ({"YOUR-SUBNETS": "YOUR-SUBNETS"}, "replaced: YOUR-SUBNETS"),
        ({"YOUR-BUCKET": "other-results"}, "may use the bucket results, and not"),
        ({"YOUR-SUBNETS": "subnet-0123456789abcdef0"}, "subnet-0123456789abcdef0"),
        ({"YOUR-SECURITY-GROUP": "sg-0123456789abcdef0"}, "sg-0123456789abcdef0"),
        ({"YOUR-SECURITY-GROUP": other["SecurityGroup"]}, "different networks"),
        ({"Name: raydebias-worker": "Name: gone"}, "Deploy the stack"),
        ({"cluster_name: raydebias": "cluster_name: other"}, "billed for ever"),
        ({PARAMETER: "/gone"}, "The image"),
        ({PARAMETER: PARAMETER, f"resolve:ssm:{PARAMETER}": "ami-0123456789abcdef0"}, "ami-0123456789abcdef0"),
        ({"g6.xlarge": "g6.xlarg"}, "g6.xlarg"),
        ({": ./README.md": ": ./gone.md"}, "gone.md does not exist"),
    ]
    for edits, message in planted:
        result = account.check(edits)
        (fault,) = lines(result, "Fault")
        assert result.exit_code == 2 and message in fault
    assert "The bucket: " in lines(account.check({"YOUR-BUCKET": "missing"}), "Fault")[0]
    renamed = {
        "YOUR-BUCKET": "other-results",
        "YOUR-SECURITY-GROUP": other["SecurityGroup"],
        "YOUR-SUBNETS": other["Subnets"],
    }
    renamed |= {"cluster_name: raydebias": "cluster_name: other", "Name: raydebias-": "Name: other-"}
    assert account.check(renamed).exit_code == 0


def test_no_spot_quota_names_on_demand_workers_and_those_have_their_own(account):
    account.quotas["L-3819A6DF"] = 0
    (fault,) = lines(account.check(), "Fault")
    assert "spot G and VT" in fault and "`market`" in fault
    result = account.check({"&market {MarketType: spot}": "&market {}"})
    assert result.exit_code == 0 and "on-demand G and VT instances (L-DB2E81BA) is 8" in lines(result, "Note ")[0]
    account.quotas["L-1216C47A"] = 1
    assert "on-demand standard" in lines(account.check(), "Fault")[0]


def test_a_head_that_powered_off_is_named(account):
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "ray-cluster-name", "Value": "raydebias"}]}]
    (node,) = account.ec2.run_instances(ImageId=account.image, MinCount=1, MaxCount=1, TagSpecifications=tags)[
        "Instances"
    ]
    account.ec2.stop_instances(InstanceIds=[node["InstanceId"]])
    assert f"--instance-ids {node['InstanceId']}" in lines(account.check(), "Note ")[0]


@pytest.mark.parametrize(("name", "says"), [("aws", "$12.81"), ("gcp", "$11.24"), ("machines", "YOUR-HEAD")])
def test_with_no_credentials_nothing_is_contacted(name, says, monkeypatch):
    import os
    import socket

    for variable in [key for key in os.environ if key.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(variable)
    contacted = []

    def refuse(*address, **options):
        contacted.append(address)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    result = cli("check", f"cluster/{name}.yaml")
    assert result.exit_code == 2 and says in result.stdout and "Placeholders" in result.stdout and not contacted
    assert name == "machines" or "credentials" in result.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("upscaling_speed", "upscaling_sped", "upscaling_sped"),
        ('"2025-11"', "2025-11-30", "date is not"),
        ("head_idle_minutes: 60", "head_idle_minutes: 1h", "number of minutes"),
        ("head_idle_minutes: 60", "head_idle_minutes: true", "number of minutes"),
        ("type: aws", "type: azure", "provider.type"),
        ('"0.83"', '"$0.83"', "dollars for an hour"),
        ("head_node_type: head", "head_node_type: top", "Ray refuses"),
        ("  region", "\tregion", "tab"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(old, new, message, tmp_path):
    (tmp_path / "aws.yaml").write_text(Path("cluster/aws.yaml").read_text().replace(old, new))
    result = cli("check", tmp_path / "aws.yaml")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "ends"), [("", "", True), ("idle_head", "other", False), ("min_workers: 0", "min_workers: 1", False)]
)
def test_the_heads_end_is_promised_only_where_it_can_come(old, new, ends, tmp_path):
    (tmp_path / "aws.yaml").write_text(Path("cluster/aws.yaml").read_text().replace(old, new))
    assert ("idle for 60 minutes" in check._cost(ClusterFile.read(str(tmp_path / "aws.yaml"))).text) == ends
