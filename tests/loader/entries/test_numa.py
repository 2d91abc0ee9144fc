"""An entry's pages are spread over the NUMA nodes that the process may use."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from quantmesh_loader.entries import numa


def test_only_the_nodes_of_usable_processors_count(tmp_path):
    for processor in range(12):
        (tmp_path / f"node{processor // 4}/cpu{processor}").mkdir(parents=True)
    assert numa.nodes_of({0, 1, 11}, tmp_path) == {0, 2}


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA")
def test_the_kernel_takes_the_policy_for_that_thread_alone():
    def policy():
        return Path("/proc/thread-self/numa_maps").read_text().split()[1]

    with ThreadPoolExecutor(1, initializer=numa.interleave, initargs=[{0}]) as thread:
        assert (thread.submit(policy).result(), policy()) == ("interleave:0", "default")
