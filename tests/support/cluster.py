"""A Ray cluster that is started as a user would start it, on nodes that are network namespaces without a way out."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import wait_until

BIN = Path(sys.executable).parent
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
HEAD = f"{ADDRESSES[0]}:6379"  # "auto" could find another test's Ray


def has_namespaces():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode == 0
    return False


class Cluster:
    def __init__(self, folder, holders):
        self.folder, self._holders, self._nodes = folder, holders, {}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = os.environ | {
            "HOME": str(folder),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_initial_delay_ms": "1000",
        }

    def inside(self, node, *command):
        return ["nsenter", f"--net=/proc/{self._holders[node].pid}/ns/net", *map(str, command)]

    def run(self, *command, node=0):
        return subprocess.run(self.inside(node, *command), env=self._environment, capture_output=True, text=True)

    def launch(self, *command):
        return subprocess.Popen(self.inside(0, *command), env=self._environment, stdout=subprocess.PIPE, text=True)

    def start(self, node, cpus, *more, **variables):
        role = (
            [f"--address={HEAD}"] if node else ["--head", "--dashboard-host=127.0.0.1", f"--temp-dir={self.folder}/ray"]
        )
        options = [f"--node-ip-address={ADDRESSES[node]}", f"--num-cpus={cpus}", "--object-store-memory=100000000"]
        command = self.inside(
            node, "ray", "start", "--block", "--disable-usage-stats", '--resources={"TPU":0}', *role, *options, *more
        )
        log = self.folder / f"node-{node}.log"
        environment = self._environment | {"QUANTMESH_STORE": str(self.store(node)), "PYTHONUNBUFFERED": "1"}
        environment["XDG_CACHE_HOME"] = str(self.folder / f"cache-{node}")
        environment |= variables
        with log.open("w") as file:
            self._nodes[node] = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        wait_until(lambda: "runtime started" in log.read_text() or self._nodes[node].poll() is not None)
        assert self._nodes[node].poll() is None, log.read_text()

    def stop(self, node):
        """Without warning."""
        process = self._nodes.pop(node)
        if process.poll() is None:
            for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
        process.wait()

    def actors(self, node):
        titles = []
        for each in psutil.Process(self._nodes[node].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                titles += [word for word in each.cmdline()[:1] if word.startswith("ray::") and "Actor" in word]
        return titles

    def store(self, node):
        return self.folder / f"store-{node}"

    def submit(self, *arguments):
        return self.run("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "quantmesh", *arguments)

    def replicas(self):
        return json.loads(self.run("quantmesh", "status", "--json").stdout)["models"][0]["replicas"]

    def complete(self):
        code = (
            "from quantmesh import *; print(Client().generate('The', SamplingParams(seed=1))[0].outputs[0].token_ids)"
        )
        result = self.run("python", "-c", code)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


@contextlib.contextmanager
def two_nodes():
    """Neither node's Ray is started yet."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="qm-")))
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # a namespace lasts until its holder's input closes
        holders = [
            stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in ADDRESSES
        ]
        for holder in holders:
            holder.stdout.readline()
        cluster = Cluster(folder, holders)
        pair = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        subprocess.run(cluster.inside(0, *pair.split()), check=True)
        for node, address in enumerate(ADDRESSES):
            script = f"ip link set lo up && ip address add {address}/24 dev wire && ip link set wire up"
            subprocess.run(cluster.inside(node, "sh", "-c", script), check=True)
        try:
            yield cluster
        finally:
            for node in sorted(cluster._nodes, reverse=True):
                cluster.stop(node)
