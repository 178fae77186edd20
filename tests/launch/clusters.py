"""Ray clusters and a mock of AWS, all on loopback."""

import contextlib
import itertools
import os
import secrets
import socket
import socketserver
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from raydebias.launch.local_cluster import LOOPBACK_ENVIRONMENT, free_port
from tests.helpers import started, wait_for

BIN = Path(sys.executable).parent


class Gate:
    """Jobs whose name fits `jobs` wait until it opens, so that a search cannot end before a test has acted on it.

    A job reads its checkpoint as it starts, and writes it after each epoch. It `passes` the first few of those.
    """

    def __init__(self, folder, jobs, passes=0):
        self.file = folder / "gate"
        self.file.touch()
        folders = [str(Path(__file__).with_name("gate")), os.environ.get("PYTHONPATH")]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            "TEST_GATE": str(self.file),
            "TEST_GATE_PATTERN": f"*/checkpoints/*/{jobs}/*",
            "TEST_GATE_PASSES": str(passes),
        }

    def wait_for(self, processes):
        wait_for(lambda: len(list(self.file.parent.glob("gate-holds-*"))) >= processes)

    def open(self):
        self.file.unlink()


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def marked(marker):
    """The live processes that inherited this value of TEST_MARKER."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_MARKER") == marker and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def family(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def titled(pid, title):
    found = []
    for process in family(pid):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline()[:1]):
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


# Tests run side by side, so each of xdist's processes has a range.
_ports = itertools.count(20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")))


def quiet_port():
    """Under the range that the kernel hands out, so that no part of Ray takes it before its own server starts."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def quiet_environment(**more):
    """Its home has a cluster file, so Ray's dashboard asks no metadata address which cloud it is on."""
    with tempfile.TemporaryDirectory(prefix="rd") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(home, ".ray").mkdir()
        Path(home, ".ray/auth_token").write_text(secrets.token_hex(32))
        inherited = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS" and "AWS_" not in key}
        own = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "TMPDIR": home,  # `ray up` caches the ids of subnets and keys there, which the next mock cloud lacks.
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        yield inherited | LOOPBACK_ENVIRONMENT | own | more


@contextlib.contextmanager
def ray_node(environment, *options):
    """Ends only the processes that it started."""
    marker = secrets.token_hex(8)
    common = ["--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1", "--object-store-memory=200000000"]
    ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    environment = environment | {"TEST_MARKER": marker, "PYTHONUNBUFFERED": "1"}
    with started([BIN / "ray", "start", *common, *ports, *options], env=environment) as node:
        try:
            lines = []
            while "--block" not in (line := node.stdout.readline()):
                assert line, "".join(lines)
                lines.append(line)
            yield node
        finally:
            kill([*family(node.pid), *marked(marker)])


SECOND_NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
Node(RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=10**8, **ports), head=False)
print("ready", flush=True)
time.sleep(3600)
"""


@contextlib.contextmanager
def second_node(environment, address):
    """`ray start --address` refuses to run while Ray is bound to loopback."""
    with started([sys.executable, "-c", SECOND_NODE, address], env=environment) as node:
        try:
            assert "ready\n" in iter(node.stdout.readline, "")
            yield node
        finally:
            kill(family(node.pid))


@contextlib.contextmanager
def recording_proxy():
    """The variables that name a proxy which forwards nothing, and the first line of each request that it gets."""
    requests = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_address[1]}"
        names = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "grpc_proxy")
        try:
            yield dict.fromkeys(names, address) | {"no_proxy": "", "NO_PROXY": ""}, requests
        finally:
            server.shutdown()


@contextlib.contextmanager
def mock_aws():
    """The environment that points boto3 and pyarrow at a moto server."""
    port = free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-west-2",
    }
    with started(["sh", "-c", f'exec "$0" -H 127.0.0.1 -p {port} >/dev/null 2>&1', BIN / "moto_server"]):
        wait_for(lambda: answers(port))
        yield environment


def aws_client(service, environment):
    import boto3

    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    return boto3.client(service, "us-west-2", endpoint_url=environment["AWS_ENDPOINT_URL"], **keys)
