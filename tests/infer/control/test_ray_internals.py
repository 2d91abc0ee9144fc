"""Fails when a release of Ray changes anything that `control/ray/internals.py` relies on."""

import importlib.metadata
import importlib.util
import json
import mmap
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from quantmesh_infer.control.ray import internals
from tests.support.cluster import has_namespaces

RAY_FOLDER = Path(importlib.util.find_spec("ray").origin).parent

# This starts the embedded Ray, uses each private feature once, and prints what it has seen.
PROGRAM = """
import asyncio, json, os
import psutil
from quantmesh_infer.control.ray import internals, records
from quantmesh_infer.control.ray.embedded import embedded_ray

class Actor:
    def niceness(self):
        return os.nice(0)

    def crash(self):
        os._exit(1)

async def main():
    async with embedded_ray():
        import ray
        from quantmesh_infer.control.ray import cluster

        seen = {"home": os.environ["HOME"], "host": ray.util.get_node_ip_address()}
        seen["is_head"] = internals.HEAD_NODE_RESOURCE in ray.nodes()[0]["Resources"]

        records.share_secret("first")
        records.share_secret("second")
        records.put_json("kept", [1])
        records.put_json("deleted", [2])
        records.delete("deleted")
        seen["records"] = [records.secret(), records.get_json("kept"), records.get_json("deleted")]

        actor = cluster.ensure_actor(Actor, "actor", cluster.head_node_id())
        seen["added_niceness"] = await actor.niceness.remote() - os.nice(0)
        seen["programs"] = [" ".join(child.cmdline()[:4]) for child in psutil.Process().children(recursive=True)]
        await asyncio.gather(actor.crash.remote(), return_exceptions=True)
        # If Ray's error listener ran, it would print the crash in this time.
        await asyncio.sleep(0.5)
    print(json.dumps(seen))

asyncio.run(main())
"""


def test_the_next_minor_release_of_ray_is_not_allowed_until_it_has_been_tested():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    [ray] = [requirement for requirement in map(Requirement, project["dependencies"]) if requirement.name == "ray"]
    tested = Version(importlib.metadata.version("ray"))
    assert tested in ray.specifier
    assert Version(f"{tested.major}.{tested.minor + 1}") not in ray.specifier


def is_known_to_ray(word):
    """Looks for a word in the raylet, in Ray's native library, and in the Python code that starts a node."""
    paths = [RAY_FOLDER / "core/src/ray/raylet/raylet", RAY_FOLDER / "_raylet.so"]
    for path in [*RAY_FOLDER.glob("_private/**/*.py"), *RAY_FOLDER.glob("_common/**/*.py"), *paths]:
        if path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(word.encode()) >= 0:
                    return True
    return False


def test_ray_still_knows_every_undocumented_variable():
    """Ray ignores a variable that it does not know, so a renamed one would otherwise go unnoticed."""
    names = [*internals.embedded_settings(1, []), *internals.JOB_VARIABLES, internals.NICENESS_VARIABLE]
    misspelled = "RAY_worker_nicety"
    # Ray's native settings get their prefix only when they are read.
    assert [name for name in [*names, misspelled] if not is_known_to_ray(name.removeprefix("RAY_"))] == [misspelled]


def test_ray_still_knows_the_file_that_disables_its_cloud_probe(tmp_path):
    internals.disable_cloud_probe(tmp_path)
    [written] = tmp_path.iterdir()
    assert f"~/{written.name}" in (RAY_FOLDER / "dashboard/modules/usage_stats/usage_stats_head.py").read_text()


@pytest.mark.skipif(not has_namespaces(), reason="a Ray that may have changed is started only without a network")
def test_the_embedded_ray_starts_only_what_the_mesh_uses_and_prints_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    result = subprocess.run([*isolated, sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    seen = json.loads(result.stdout)

    programs = seen.pop("programs")
    assert seen == {
        "home": str(tmp_path),
        "host": "127.0.0.1",
        "is_head": True,
        "records": ["first", [1], {}],
        "added_niceness": 0,
    }
    # The two stand-ins for the agents are `cat`. A first start that had failed would have been repeated with real ones.
    assert programs.count("cat") == 2
    expected = (*internals.VITAL_PROCESSES, "sweeper", "ray::", "_worker.py")
    assert [name for name in programs if name != "cat" and not any(word in name for word in expected)] == []
