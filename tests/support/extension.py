"""Another build of the native extension, in place of the installed one."""

import importlib.util
import sys
from pathlib import Path

import quantmesh_kernels

NAME = "quantmesh_kernels._native"


def substitute(build):
    assert NAME not in sys.modules
    [file] = Path(build).glob("_native*.so")
    spec = importlib.util.spec_from_file_location(NAME, file)
    module = importlib.util.module_from_spec(spec)
    sys.modules[NAME] = module
    quantmesh_kernels._native = module
    spec.loader.exec_module(module)
