import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import has_namespaces

SESSION = """
import subprocess, sys
from quantmesh import Client
from tests.support.server import launch
from tests.support.traffic import text

with launch(sys.argv[1], "--served-model-name", "m") as server:
    assert text(server.wait().url)
    assert Client(server.grpc_address).generate("The")
    print(subprocess.check_output(["ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header"], text=True))
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not (has_namespaces() and shutil.which("strace")), reason="it needs root, iproute2 and strace")
def test_serving_a_local_model_reaches_for_nothing_but_loopback(llama, tmp_path):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", "connect,sendto,sendmsg,sendmmsg", "-o", tmp_path / "trace"]
    listening = subprocess.check_output([*isolated, *traced, sys.executable, "-c", SESSION, llama], text=True)
    calls = re.findall(r'htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert len(calls) > 10
    assert [(address, port) for port, address in calls if not is_loopback(address) or port == "53"] == []
    hosts = [line.split()[4].rpartition(":")[0].strip("[]") for line in listening.strip().splitlines()]
    assert len(hosts) > 3
    assert [host for host in hosts if host == "*" or not is_loopback(host)] == []


@pytest.mark.parametrize(
    ("arguments", "shown", "also_unwanted"),
    [([], "undeploy", {"pydantic", "asyncio", "rich"}), (["serve"], "--replicas", set())],
)
def test_help_imports_nothing_heavy(arguments, shown, also_unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "quantmesh", *arguments, "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (shown in done.stdout, "typer" in imported) == (True, True)
    heavy = {"torch", "ray", "numpy", "grpc", "fastapi", "transformers", "tokenizers", "huggingface_hub"}
    assert not imported & (heavy | also_unwanted)
