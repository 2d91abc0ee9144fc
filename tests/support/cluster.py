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
# Commands name the head, because "auto" could find another test's Ray.
HEAD = f"{ADDRESSES[0]}:6379"


def has_namespaces():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode == 0
    return False


def nodes_of(replicas):
    """Gives the nodes of the ranks of each ready replica, in sorted order."""
    ready = [replica for replica in replicas if replica["state"] == "ready"]
    return sorted(sorted(rank["node"] for rank in replica["ranks"]) for replica in ready)


class Cluster:
    def __init__(self, folder, holders):
        self.folder = folder
        self._holders = holders
        self._nodes = {}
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
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        self._environment.pop("QUANTMESH_PREFIX_CACHE_MAX_BYTES", None)

    def network(self, node):
        return f"/proc/{self._holders[node].pid}/ns/net"

    def inside(self, node, *command):
        return ["nsenter", f"--net={self.network(node)}", *map(str, command)]

    def run(self, *command, node=0):
        return subprocess.run(self.inside(node, *command), env=self._environment, capture_output=True, text=True)

    def launch(self, *command):
        return subprocess.Popen(self.inside(0, *command), env=self._environment, stdout=subprocess.PIPE, text=True)

    def limit_link(self, rate):
        """Holds both directions of the link to a rate, such as "1gbit"."""
        for node in range(len(ADDRESSES)):
            command = f"tc qdisc replace dev wire root tbf rate {rate} burst 128kb latency 50ms"
            subprocess.run(self.inside(node, *command.split()), check=True)

    def start(self, node, cpus, *more, wrapper=(), **variables):
        """Starts Ray on a node, under a `wrapper` command if there is one. Node 0 is the head."""
        if node == 0:
            role = ["--head", "--dashboard-host=127.0.0.1", f"--temp-dir={self.folder}/ray"]
        else:
            role = [f"--address={HEAD}"]
        options = [f"--node-ip-address={ADDRESSES[node]}", f"--num-cpus={cpus}", "--object-store-memory=100000000"]
        command = self.inside(
            node, "ray", "start", "--block", "--disable-usage-stats", '--resources={"TPU":0}', *role, *options, *more
        )
        command = [*wrapper, *command]
        environment = self._environment | {
            "QUANTMESH_STORE": str(self.store(node)),
            "XDG_CACHE_HOME": str(self.folder / f"cache-{node}"),
            "PYTHONUNBUFFERED": "1",
            **variables,
        }
        log = self.folder / f"node-{node}.log"
        with log.open("w") as file:
            self._nodes[node] = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        wait_until(lambda: "runtime started" in log.read_text() or self._nodes[node].poll() is not None)
        assert self._nodes[node].poll() is None, log.read_text()

    def stop(self, node):
        """Kills all of a node's processes without warning."""
        ray_start = self._nodes.pop(node)
        if ray_start.poll() is None:
            parent = psutil.Process(ray_start.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        ray_start.wait()

    def stop_all(self):
        for node in sorted(self._nodes, reverse=True):
            self.stop(node)

    def actors(self, node):
        """Gives the titles of the actors' processes on a node."""
        titles = []
        for process in psutil.Process(self._nodes[node].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                titles += [word for word in process.cmdline()[:1] if word.startswith("ray::") and "Actor" in word]
        return titles

    def ray_status(self):
        return self.run("ray", "status", "--address", HEAD).stdout

    def store(self, node):
        return self.folder / f"store-{node}"

    def submit(self, *arguments):
        return self.run("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "quantmesh", *arguments)

    def models(self):
        return json.loads(self.run("quantmesh", "status", "--json").stdout)["models"]

    def replicas(self):
        return self.models()[0]["replicas"]

    def complete(self):
        """Gives the tokens that `Client` gets from the only model."""
        code = (
            "from quantmesh import *; print(Client().generate('The', SamplingParams(seed=1))[0].outputs[0].token_ids)"
        )
        result = self.run("python", "-c", code)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


@contextlib.contextmanager
def two_nodes():
    """Gives a cluster of two connected namespaces. Ray is not started yet on either."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="qm-")))
        # A namespace lasts until the input of the process that holds it is closed.
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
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
            cluster.stop_all()
