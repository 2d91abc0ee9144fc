"""The order of the tests, and which of them go to one worker under `--dist loadfile`."""

from xdist.scheduler import LoadFileScheduling

# Each group is a run of paths whose tests share a mesh or a large file, and so go to one worker. The groups that take
# longest come first, so that the workers end together.
_GROUPS = [
    ("tests/mesh/shared/",),
    ("tests/mesh/test_cluster.py",),
    ("tests/mesh/test_pipeline.py",),
    ("tests/front/served/", "tests/front/test_real_models.py"),
    ("tests/mesh/team/",),
    ("tests/gpu/test_kernels.py",),
    ("tests/mesh/test_recovery.py",),
    ("tests/mesh/test_prefix_cache.py",),
    ("tests/gpu/test_devices.py",),
    ("tests/release/test_docs.py",),
    ("tests/front/test_lifecycle.py",),
    ("tests/mesh/test_changed_files.py",),
    ("tests/mesh/test_memory.py",),
    ("tests/release/test_manners.py",),
]


def position(node_id):
    """Gives the number of a test's group. All the tests that are in no group get the number after the last."""
    return next((number for number, paths in enumerate(_GROUPS) if node_id.startswith(paths)), len(_GROUPS))


class GroupScheduling(LoadFileScheduling):
    """Hands out a whole group at a time, and after the groups a file at a time."""

    def _split_scope(self, nodeid):
        number = position(nodeid)
        return _GROUPS[number][0] if number < len(_GROUPS) else super()._split_scope(nodeid)
