"""Clears up after an embedded Ray once standard input closes, which it also does when the owner is killed.

    python -m quantmesh_infer.control.ray.sweeper FOLDER

Ray's main processes die with their parent, but its agents would outlive it by a minute, trying to report that.
"""

import contextlib
import shutil
import sys

import psutil

# The processes of an embedded Ray have this variable set to its folder, and no others do.
MARK_VARIABLE = "QUANTMESH_EMBEDDED_RAY"


def kill_marked(folder: str) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK_VARIABLE) == folder:
                process.kill()


if __name__ == "__main__":
    sys.stdin.read()
    kill_marked(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
