"""`quantmesh serve` as a user runs it, on free loopback ports."""

import collections
import contextlib
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import psutil
from google.protobuf.json_format import MessageToDict
from prometheus_client.parser import text_string_to_metric_families

from quantmesh.mesh.admin import owner_proof
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.runtime.keys import bearing, mesh_secret
from quantmesh_protos.v1.admin_pb2 import StatusRequest
from quantmesh_protos.v1.admin_pb2_grpc import AdminStub
from quantmesh_protos.v1.worker_pb2 import GetLoadRequest
from quantmesh_protos.v1.worker_pb2_grpc import WorkerStub
from tests.support import command_line

PYTHON = sys.executable
# Clients of plain HTTP take this context, because loading the system's certificates would slow each of them.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
# Left alone, vLLM contacts outside hosts.
QUIET_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening_ports(process):
    return [connection.laddr.port for connection in process.net_connections() if connection.status == "LISTEN"]


class Server:
    """A running `serve` or `gateway` command. Its addresses are known once `wait` has returned."""

    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def messages(self):
        """The lines of its output that are not about a request."""
        return [line for line in self.output.splitlines() if " request=" not in line]

    def wait(self):
        wait_until(lambda: "curl" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self.url = re.search(r"OpenAI API: +(\S+)/v1", self.output)[1]
        self.grpc_address = re.search(r"gRPC: +(\S+)", self.output)[1]
        return self

    def admin(self, *arguments, **options):
        """Runs a command against this mesh in a child process, and gives its output."""
        return subprocess.check_output(command(*arguments, "--address", self.grpc_address), text=True, **options)

    def run_cli(self, *arguments, **options):
        """Runs a command against this mesh in the test's own process, which is much quicker than `admin`."""
        return command_line.run(*arguments, "--address", self.grpc_address, **options)

    def cli(self, *arguments, **options):
        """Gives the output of a command that must succeed."""
        return command_line.output(*arguments, "--address", self.grpc_address, **options)

    def cli_error(self, *arguments, **options):
        """Gives the standard error of a command that must fail."""
        return command_line.error(*arguments, "--address", self.grpc_address, **options)

    def status(self):
        """Gives what `quantmesh status --json` prints. Any thread may call it."""
        with open_channel(self.grpc_address, os.environ.get("QUANTMESH_SSL_CA_CERTS")) as channel:
            found = AdminStub(channel).Status(StatusRequest(), timeout=120, metadata=owner_proof(self.grpc_address))
        return MessageToDict(found, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

    def model_names(self):
        return [model["name"] for model in self.status()["models"]]

    def model_status(self, name="m"):
        return next(model for model in self.status()["models"] if model["name"] == name)

    def replicas(self, name="m"):
        return self.model_status(name)["replicas"]

    def workers(self, name="m"):
        """Gives the process of rank 0 for each ready replica."""
        ready = [replica for replica in self.replicas(name) if replica["state"] == "ready"]
        return [psutil.Process(replica["ranks"][0]["pid"]) for replica in ready]

    @property
    def worker(self):
        """The process of rank 0 in the first model's only ready replica."""
        [worker] = self.workers(self.model_names()[0])
        return worker

    @property
    def controller(self):
        return psutil.Process(self.status()["controller"]["pid"])

    def load_of(self, worker):
        """Asks a worker's process for its load. Ray listens there too, so each of its ports is tried."""
        for port in listening_ports(worker):
            with open_channel(f"127.0.0.1:{port}") as channel, contextlib.suppress(grpc.RpcError):
                return WorkerStub(channel).GetLoad(GetLoadRequest(), timeout=10, metadata=bearing(mesh_secret()))
        raise AssertionError(f"{worker} is no rank 0")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get(self, path, verify=NO_CERTIFICATES, **options):
        return httpx.get(self.url + path, verify=verify, timeout=120, **options)

    def post(self, path, verify=NO_CERTIFICATES, **options):
        return httpx.post(self.url + path, verify=verify, timeout=120, **options)

    def listed(self):
        """Maps each name in /v1/models to its base model, or to None if it is no adapter."""
        return {model["id"]: model.get("parent") for model in self.get("/v1/models").json()["data"]}

    def metrics(self, model=None, **options):
        """Gives the metrics by name, summed over their labels. With `model`, other models' samples are left out."""
        totals = collections.Counter()
        for family in text_string_to_metric_families(self.get("/metrics", **options).text):
            for sample in family.samples:
                if model is None or sample.labels.get("model", model) == model:
                    totals[sample.name.removeprefix("quantmesh_")] += sample.value
        return dict(totals)

    def health(self):
        return self.get("/health").status_code


def command(*arguments):
    return [PYTHON, "-m", "quantmesh", *map(str, arguments)]


def launch(model, *options):
    return launch_command("serve", model, *options)


@contextlib.contextmanager
def launch_command(*given, wrapper=()):
    """Starts a command that serves, and ends it with Ctrl-C. `wrapper` is a command that it is run under."""
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*wrapper, *command(*given, "--port", 0, "--grpc-port", 0)]
        variables = {name: value for name, value in os.environ.items() if name != "QUANTMESH_PREFIX_CACHE_MAX_BYTES"}
        with subprocess.Popen(arguments, env=variables, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(60)
                finally:
                    process.kill()
