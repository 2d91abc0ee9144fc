"""Names the files that remember a GPU's checks, so that a later start need not repeat them."""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import quantmesh_kernels
from quantmesh_protos.runtime.cache_folder import cache_folder

_DRIVER_LIBRARIES = ("libcuda.so", "libamdhip64.so", "libhsa-runtime64.so")
_MEMORY_MAP = Path("/proc/self/maps")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DEVICE_FILES = ("nvidia[0-9]*", "dri/render*", "kfd", "dxg")
_VARIABLE_PREFIXES = ("CUDA_", "HIP_", "ROCR_", "HSA_", "TRITON_", "LD_", "PYTHONPATH")


def card_record(card: str, *question: object) -> Path:
    """Gives the file for a question about a model of card, with this driver and software. The card must be open."""
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in _MEMORY_MAP.read_text().splitlines()}
    libraries = sorted(path for path in mapped if path.name.startswith(_DRIVER_LIBRARIES) and path.exists())
    driver = [os.uname().release, *(f"{path} {path.stat().st_size}" for path in libraries)]
    return _record([card, driver, *question])


def boot_record(*question: object) -> Path:
    """Gives the file for a question about this machine's cards, which holds until it restarts. It needs no torch."""
    devices = sorted(str(path) for pattern in _DEVICE_FILES for path in Path("/dev").glob(pattern))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES))
    return _record([_BOOT_ID.read_text(), devices, variables, sys.executable, *question])


def read(record: Path) -> Any:
    """Gives what was remembered, or None."""
    try:
        return json.loads(record.read_text())
    except (OSError, ValueError):
        return None


def write(record: Path, answer: object) -> None:
    """Remembers an answer if it can. With a home folder that is read-only, every start checks again."""
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(answer))


def _record(parts: Iterable[object]) -> Path:
    digest = hashlib.sha256(json.dumps([software(), *parts]).encode())
    return cache_folder() / "gpu-checks" / digest.hexdigest()


@functools.cache
def software() -> list[str]:
    """Gives the versions of torch and Triton, and a digest of the kernels' source."""
    digest = hashlib.sha256()
    for source in sorted(Path(quantmesh_kernels.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    names = ("torch", "triton", "triton-rocm", "pytorch-triton-rocm")
    versions = [package.version for name in names for package in metadata.distributions(name=name)]
    return [*versions, digest.hexdigest()]
