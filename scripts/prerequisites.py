"""Checks that this machine can build quantmesh, and prints a line for each thing that it lacks.

make runs it before it downloads anything, and CMake runs it under `pip install`. Python 3.6 must be able to parse it.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

OLDEST = (3, 11)
# Ray has wheels for no later Python.
NEWEST = (3, 14)
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
CXX20 = """
#include <algorithm>
#include <span>
int largest(std::span<const int> numbers) { return std::ranges::max(numbers); }
"""


def check_platform() -> str:
    if platform.system() != "Linux":
        return f"quantmesh needs Linux, and this is {platform.system()}"
    if not OLDEST <= sys.version_info[:2] <= NEWEST:
        return (
            f"quantmesh needs Python 3.{OLDEST[1]} to 3.{NEWEST[1]}, and this is {platform.python_version()}: "
            "install python3.12, for example, and give make PYTHON=python3.12"
        )
    return ""


def check_venv() -> str:
    if find_spec("venv") and find_spec("ensurepip"):
        return ""
    return f"Python cannot make a virtual environment: install {PYTHON}-venv"


def check_headers() -> str:
    if os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return ""
    return f"Python's headers are missing: install {PYTHON}-dev ({PYTHON}-devel on Fedora)"


def check_compiler() -> str:
    # This is how scikit-build-core chooses the compiler.
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    command = shlex.split(compiler)
    if not shutil.which(command[0]):
        return f"The C++ compiler {command[0]} is missing: install g++ (gcc-c++ on Fedora), or name another in CXX"
    command += ["-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if platform.machine() == "x86_64":
        # This is the newest flag that the kernels use.
        command.append("-mavxvnni")
    if subprocess.run(command, input=CXX20, text=True, capture_output=True).returncode:
        return (
            f"The C++ compiler {command[0]} is too old or incomplete: "
            "install g++ 11 or later (gcc-c++ on Fedora), and name it in CXX, as in CXX=g++-12"
        )
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", action="store_true", help="also check that Python can make a virtual environment")
    arguments = parser.parse_args()

    problem = check_platform()
    if problem:
        sys.exit(problem)
    problems = [check_compiler(), check_headers()]
    if arguments.venv:
        problems.append(check_venv())
    if any(problems):
        sys.exit("\n".join(filter(None, problems)))


if __name__ == "__main__":
    main()
