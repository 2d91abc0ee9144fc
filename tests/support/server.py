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

PYTHON = sys.executable
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # for plain HTTP; loading the system's slows each client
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


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def messages(self):
        """The lines of its output that are not about a request."""
        return [line for line in self.output.splitlines() if not line.startswith("request=")]

    def wait(self):
        wait_until(lambda: "curl" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self.url = re.search(r"OpenAI API: +(\S+)/v1", self.output)[1]
        self.grpc_address = re.search(r"gRPC: +(\S+)", self.output)[1]
        return self

    @property
    def worker(self):
        [replica] = [each for each in self.status()["models"][0]["replicas"] if each["state"] == "ready"]
        return psutil.Process(replica["ranks"][0]["pid"])

    def admin(self, *arguments, **options):
        return subprocess.check_output(command(*arguments, "--address", self.grpc_address), text=True, **options)

    def status(self):
        """What `quantmesh status --json` prints, without the second that a process takes to start."""
        with open_channel(self.grpc_address, os.environ.get("QUANTMESH_SSL_CA_CERTS")) as channel:
            found = AdminStub(channel).Status(StatusRequest(), timeout=120, metadata=owner_proof(self.grpc_address))
        return MessageToDict(found, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

    def replicas(self, name="m"):
        return next(model["replicas"] for model in self.status()["models"] if model["name"] == name)

    def load_of(self, worker):
        """Its port is the one of its process that serves `Worker`."""
        for port in [each.laddr.port for each in worker.net_connections() if each.status == "LISTEN"]:
            with open_channel(f"127.0.0.1:{port}") as channel, contextlib.suppress(grpc.RpcError):
                return WorkerStub(channel).GetLoad(GetLoadRequest(), timeout=10, metadata=bearing(mesh_secret()))
        raise AssertionError(f"{worker} is no rank 0")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metrics(self, verify=NO_CERTIFICATES, **options):
        """By name, summed over their labels."""
        totals = collections.Counter()
        for family in text_string_to_metric_families(httpx.get(f"{self.url}/metrics", verify=verify, **options).text):
            for sample in family.samples:
                totals[sample.name.removeprefix("quantmesh_")] += sample.value
        return dict(totals)

    def health(self):
        return httpx.get(f"{self.url}/health", verify=NO_CERTIFICATES).status_code


def command(*arguments):
    return [PYTHON, "-m", "quantmesh", *map(str, arguments)]


def launch(model, *options):
    return launch_command("serve", model, *options)


@contextlib.contextmanager
def launch_command(*given, wrapper=()):
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*wrapper, *command(*given, "--port", 0, "--grpc-port", 0)]
        with subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(60)
                finally:
                    process.kill()
