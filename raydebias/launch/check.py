"""`raydebias check`: what would stop `ray up` or its first search, and what the cluster can cost. It only reads."""

import importlib.util
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from raydebias.errors import InputError
from raydebias.launch.addresses import variables_set
from raydebias.launch.cluster_file import ClusterFile
from raydebias.store.folder import Folder

PLACEHOLDER = re.compile(r"YOUR-[A-Z-]*[A-Z]")
# EC2 counts vCPUs by an instance type's first letters. Each quota has a name, and codes for on demand and for spot.
QUOTAS = {
    "g|gr|vt": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    "p": ("P", "L-417A185B", "L-7212CCBC"),
    "[acdhimrtz]": ("standard", "L-1216C47A", "L-34B43A08"),
}
DENIED = re.compile("AccessDenied|UnauthorizedOperation|NoSuchResource")
STEP_ONE = "Deploy the stack, cluster/aws-setup.yaml, under the cluster's name, and copy its outputs into the file."


class Line(NamedTuple):
    kind: Literal["OK", "Fault", "Note", "Not checked", "Cost"]
    text: str


def check_cluster(file: str) -> list[Line]:
    cluster = ClusterFile.read(file)
    kind = cluster.provider["type"]
    found = list(_in_the_file(cluster))
    if kind == "aws":
        # Left alone, boto3 would ask a metadata address for credentials.
        with variables_set({"AWS_EC2_METADATA_DISABLED": "true"} | dict(os.environ)):
            found += _Aws(cluster).lines()
    elif kind == "gcp":
        found += _google(cluster)
    else:
        return [*found, Line("Not checked", "Whether the machines answer, and the bucket.")]
    return [*found, _cost(cluster)]


def _in_the_file(cluster: ClusterFile) -> Iterator[Line]:
    placeholders = dict.fromkeys(PLACEHOLDER.findall(str(cluster.written)))
    if placeholders:
        yield Line("Fault", f"Placeholders are still to be replaced: {', '.join(placeholders)}.")
    key = cluster.config["auth"].get("ssh_private_key")
    for path in (*cluster.config["file_mounts"].values(), *filter(None, [key])):
        if not PLACEHOLDER.search(path) and not Path(path).expanduser().exists():
            yield Line("Fault", f"{path} does not exist. Run `ray up` from the repository's root.")
    for program in ("ssh", "rsync"):
        if not shutil.which(program):
            yield Line("Fault", f"`ray up` needs {program} on this machine.")


def _cost(cluster: ClusterFile) -> Line:
    try:
        cluster.check_prices()
    except InputError as error:
        return Line("Not checked", str(error))
    head = next(iter(cluster.kinds.values()))
    minutes = cluster.provider.get("head_idle_minutes")
    is_watched = "idle_head" in str(cluster.config["head_start_ray_commands"])
    keeps_workers = any(kind.get("min_workers") for kind in cluster.config["available_node_types"].values())
    ends = minutes and is_watched and not keeps_workers
    idle = f"until it has been idle for {minutes} minutes" if ends else "until `ray down`"
    return Line(
        "Cost",
        f"At most ${cluster.most_per_hour():,.2f} an hour, at the file's on-demand prices of "
        f"{cluster.provider['prices_from']}. The head alone costs ${head.price:,.2f} an hour, {idle}.",
    )


def _bucket(cluster: ClusterFile) -> str | None:
    """The address of the one for results, unless it is still a placeholder."""
    found = re.search(r"RAYDEBIAS_OUT=((?:s3|gs)://[^/\s'\"]+)", str(cluster.config["initialization_commands"]))
    return found[1] if found and not PLACEHOLDER.search(found[1]) else None


def _google(cluster: ClusterFile) -> Iterator[Line]:
    if not importlib.util.find_spec("googleapiclient"):
        yield Line("Fault", "`ray up` needs Google's client: pip install '.[gcp]'")
    credentials = os.environ.get(
        "GOOGLE_APPLICATION_CREDENTIALS", "~/.config/gcloud/application_default_credentials.json"
    )
    bucket = _bucket(cluster)
    if not Path(credentials).expanduser().is_file():
        yield Line("Fault", "There are no Google credentials. Run `gcloud auth application-default login`.")
    elif bucket:
        try:
            exists = Folder.at(bucket).exists("")
            yield Line("OK", f"The bucket {bucket}.") if exists else Line("Fault", f"There is no bucket {bucket}.")
        except OSError as error:
            yield Line("Fault", f"The bucket {bucket} cannot be read: {error}")
    zone = cluster.provider.get("availability_zone")
    if set(re.findall(r"zones/([^/]+)/diskTypes", str(cluster.written))) - {zone}:
        yield Line("Fault", f"diskType must name the cluster's own zone, {zone}.")
    yield Line(
        "Not checked",
        "On GCP: the network, the workers' account, the image, the quotas and stopped nodes. "
        f"Start a head that has powered off with: gcloud compute instances start --zone {zone} NAME",
    )


class _Aws:
    def __init__(self, cluster: ClusterFile) -> None:
        self.cluster = cluster
        self.name = cluster.config["cluster_name"]
        self.region = cluster.provider.get("region")
        types = cluster.config["available_node_types"]
        self.nodes: dict[str, Any] = {name: types[name]["node_config"] for name in cluster.kinds}

    def lines(self) -> list[Line]:
        if not importlib.util.find_spec("boto3"):
            return [Line("Fault", "`ray up` needs boto3: pip install '.[aws]'")]
        found = self._asking("The credentials", self._credentials, "Run `aws configure`, or set AWS_PROFILE.")
        if found[0].kind != "OK":
            return [*found, Line("Not checked", "The bucket, the stack, the image and the quotas.")]
        found += self._asking("The bucket", self._results, "The stack creates it, and your credentials must reach it.")
        found += self._asking("The stack's network", self._network, STEP_ONE)
        found += self._asking("The stack's roles", self._roles, STEP_ONE)
        found += self._asking("The image", self._images, f"ImageId must name one in {self.region}.")
        found += self._asking("The instance types and quotas", self._quotas, "")
        return found + self._asking("Stopped nodes", self._stopped, "")

    def _asking(self, about: str, check: Callable[[], Iterator[Line]], remedy: str) -> list[Line]:
        from botocore.exceptions import BotoCoreError, ClientError

        found: list[Line] = []
        try:
            found.extend(check())
        except (BotoCoreError, ClientError) as error:
            if DENIED.search(str(error)):
                return [*found, Line("Not checked", f"{about}: {error}")]
            found.append(Line("Fault", f"{about}: {str(error).rstrip('.')}. {remedy}".strip()))
        return found

    def _client(self, service: str) -> Any:
        import boto3
        from botocore.config import Config

        quick = Config(connect_timeout=10, retries={"max_attempts": 1})
        return boto3.Session(region_name=self.region).client(service, config=quick)

    def _named(self, key: str) -> list[Any]:
        """What the node types give for a key, without placeholders."""
        values = [node[key] for node in self.nodes.values() if key in node]
        flat = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return [each for at, each in enumerate(flat) if each not in flat[:at] and not PLACEHOLDER.search(str(each))]

    def _credentials(self) -> Iterator[Line]:
        yield Line("OK", f"The credentials, of {self._client('sts').get_caller_identity()['Arn']}.")

    def _results(self) -> Iterator[Line]:
        if bucket := _bucket(self.cluster):
            self._client("s3").head_bucket(Bucket=bucket.removeprefix("s3://"))
            yield Line("OK", f"The bucket {bucket}.")

    def _network(self) -> Iterator[Line]:
        if not self._named("SubnetIds") or not self._named("SecurityGroupIds"):
            yield Line("Not checked", "The stack's network, for which the file has no ids.")
            return
        ec2 = self._client("ec2")
        subnets = ec2.describe_subnets(SubnetIds=self._named("SubnetIds"))["Subnets"]
        groups = ec2.describe_security_groups(GroupIds=self._named("SecurityGroupIds"))["SecurityGroups"]
        if len({each["VpcId"] for each in subnets + groups}) > 1:
            yield Line("Fault", f"The subnets and the security group are of different networks. {STEP_ONE}")
        else:
            yield Line("OK", "The stack's subnets and security group.")

    def _roles(self) -> Iterator[Line]:
        bucket = _bucket(self.cluster)
        for name in (profile["Name"] for profile in self._named("IamInstanceProfile") if "Name" in profile):
            rights = self._rights(name)
            ends = re.search(r"ray-cluster-name': '([^']*)'", rights)
            reached = set(re.findall(r"arn:aws:s3:::([^/'*]+)['/]", rights))
            if ends and ends[1] != self.name:
                text = f"{name} may end the workers of the cluster {ends[1]} alone, so those of {self.name}"
                yield Line("Fault", f"{text} would be billed for ever. {STEP_ONE}")
                return
            if bucket and reached and bucket.removeprefix("s3://") not in reached:
                yield Line("Fault", f"The stack's role {name} may use the bucket {min(reached)}, and not {bucket}.")
                return
            yield Line("OK", f"The stack's role {name}.")

    def _rights(self, profile: str) -> str:
        """All of its policies, as text."""
        iam = self._client("iam")
        documents = []
        for role in iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]:
            name = role["RoleName"]
            for policy in iam.list_role_policies(RoleName=name)["PolicyNames"]:
                documents.append(iam.get_role_policy(RoleName=name, PolicyName=policy))
            for policy in iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]:
                version = iam.get_policy(PolicyArn=policy["PolicyArn"])["Policy"]["DefaultVersionId"]
                documents.append(iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId=version))
        return str(documents)

    def _images(self) -> Iterator[Line]:
        for image in self._named("ImageId"):
            if image.startswith("resolve:ssm:"):
                image = self._client("ssm").get_parameter(Name=image.removeprefix("resolve:ssm:"))["Parameter"]["Value"]
            exists = self._client("ec2").describe_images(ImageIds=[image])["Images"]
            yield Line("OK", f"The image {image}.") if exists else Line("Fault", f"The image {image} is withdrawn.")

    def _quotas(self) -> Iterator[Line]:
        types = self._client("ec2").describe_instance_types(InstanceTypes=self._named("InstanceType"))["InstanceTypes"]
        cores = {each["InstanceType"]: each["VCpuInfo"]["DefaultVCpus"] for each in types}
        needs: dict[tuple[str, str], list[int]] = defaultdict(list)
        for name, node in self.nodes.items():
            spot = (node.get("InstanceMarketOptions") or {}).get("MarketType") == "spot"
            for letters, (family, *codes) in QUOTAS.items():
                if re.match(rf"({letters})\d", node.get("InstanceType", "")):
                    title = f"{'spot' if spot else 'on-demand'} {family} instances"
                    needs[title, codes[spot]] += [cores[node["InstanceType"]]] * self.cluster.kinds[name].count
        for (title, code), sizes in needs.items():
            quota = self._client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"][
                "Value"
            ]
            text = f"The quota for {title} ({code}) is {quota:g} vCPUs."
            if quota < min(sizes):
                other = ", or take on-demand workers: see `market` in the file" * title.startswith("spot")
                yield Line("Fault", f"{text} One node needs {min(sizes)}. Ask for more in Service Quotas{other}.")
            elif quota < sum(sizes):
                yield Line("Note", f"{text} That lets a search run, and the file's caps would take {sum(sizes)}.")
            else:
                yield Line("OK", text)

    def _stopped(self) -> Iterator[Line]:
        wanted = {"tag:ray-cluster-name": self.name, "instance-state-name": "stopped"}
        found = self._client("ec2").describe_instances(
            Filters=[{"Name": key, "Values": [wanted[key]]} for key in wanted]
        )
        for node in (node["InstanceId"] for group in found["Reservations"] for node in group["Instances"]):
            yield Line(
                "Note",
                f"{node} is stopped, and its disk is still billed. `ray up` and `ray down` pass it over until you run: "
                f"aws ec2 start-instances --region {self.region} --instance-ids {node}",
            )
