"""vLLM has an environment of its own, which `make test-vllm` builds."""

import os
from pathlib import Path

import pytest

from tests.support.server import QUIET_VLLM

BIN = Path(__file__).parents[2] / ".cache/vllm/bin"


@pytest.fixture(scope="session", autouse=True)
def python():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET_VLLM | {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}).items():
            patch.setenv(name, value)
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield os.fspath(BIN / "python")
