import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_89", "gfx942"))]
)
def test_every_kernel_compiles_within_the_shared_memory(target, tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-m", "tests.gpu.compile_for", target], env=variables)
    kernels = list(map(json.loads, printed.splitlines()))
    assert {kernel["name"] for kernel in kernels} == {"_embed", "_norm", "_product", "_rotate", "_remember", "_attend"}
    for kernel in kernels:
        assert kernel["bytes"] > 0
        assert kernel["shared"] <= kernel["limit"], kernel
        assert kernel["tensor_cores"] == (kernel["name"] in ("_product", "_attend"))
