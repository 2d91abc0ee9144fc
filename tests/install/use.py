"""What a new user does with an installed quantmesh. It runs in a network namespace, with nothing of the checkout."""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from quantmesh import LLM, Client, SamplingParams

MODEL = sys.argv[1]
GREEDY = SamplingParams(temperature=0)
assert os.getuid() != 0


def started(command, sign):
    log = Path(f"{command[0]}.log")
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
    while sign not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)
    return process


def ask_both_ways():
    body = json.dumps({"model": "m", "prompt": "The", "temperature": 0}).encode()
    request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply, Client() as client:
        return [json.load(reply)["choices"][0]["text"], client.generate("The", GREEDY)[0].outputs[0].text]


with LLM(MODEL) as llm:
    texts = [llm.generate("The", GREEDY)[0].outputs[0].text]

with started(["quantmesh", "serve", MODEL, "--served-model-name", "m"], "curl") as server:
    try:
        texts += ask_both_ways()
        for path, sign in (("", "page/app.js"), ("page/server.js", "chat/completions"), ("page/style.css", "{")):
            with urllib.request.urlopen(f"http://127.0.0.1:8000/{path}") as reply:
                assert sign in reply.read().decode()
    finally:
        server.terminate()

# This file and these variables keep Ray from contacting outside hosts.
Path("~/ray_bootstrap_config.yaml").expanduser().write_text("{}")
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(16),
)
head = "--head --block --node-ip-address=127.0.0.1 --dashboard-host=127.0.0.1 --disable-usage-stats --num-cpus=2"
more = ['--resources={"TPU":0}', "--object-store-memory=100000000", f"--temp-dir={Path.cwd()}/ray"]
started(["ray", "start", *head.split(), *more], "runtime started")  # Ray ends with the namespace.
for job in (["deploy", MODEL, "--served-model-name", "m"], ["scale", "m", "--replicas", "2"]):
    subprocess.run(["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "quantmesh", *job], check=True)
[model] = json.loads(subprocess.check_output(["quantmesh", "status", "--json"]))["models"]
print(json.dumps({"texts": texts + ask_both_ways(), "states": [replica["state"] for replica in model["replicas"]]}))
