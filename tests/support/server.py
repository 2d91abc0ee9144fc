"""`quantmesh serve` as a user runs it, on free loopback ports."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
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

    def wait(self):
        wait_until(lambda: "curl" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self.url = re.search(r"OpenAI API: +(\S+)/v1", self.output)[1]
        self.grpc_address = re.search(r"gRPC: +(\S+)", self.output)[1]
        return self

    @property
    def worker(self):
        return psutil.Process(int(re.findall(r"pid (\d+)", self.output)[-1]))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def health(self):
        return httpx.get(f"{self.url}/health").status_code


def command(*arguments):
    return [sys.executable, "-m", "quantmesh", *map(str, arguments)]


@contextlib.contextmanager
def launch(model, *options):
    with tempfile.NamedTemporaryFile() as log:
        arguments = command("serve", model, "--port", 0, "--grpc-port", 0, *options)
        with subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()
