"""vLLM has an environment of its own, which `make test-vllm` builds."""

import os
from pathlib import Path

import pytest

BIN = Path(__file__).parents[2] / ".cache/vllm/bin"
# Left alone, vLLM contacts outside hosts.
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="session", autouse=True)
def python():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET | {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}).items():
            patch.setenv(name, value)
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield os.fspath(BIN / "python")
