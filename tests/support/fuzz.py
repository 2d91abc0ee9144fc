"""Property tests are seeded and quick, unless QUANTMESH_FUZZ asks for that many times the examples, at random."""

import copy
import inspect
import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

EDGES = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    2**24,
    2**31,
    2**63,
    10**400,
    0.5,
    1e-300,
    1e300,
    float("inf"),
    float("nan"),
    "",
    "re:(",
    "\ud800",
]
SCALARS = st.none() | st.booleans() | st.sampled_from(EDGES) | st.integers(-2, 600) | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


def examples(count):
    times = int(os.environ.get("QUANTMESH_FUZZ", 0))
    limits = {"max_examples": count * max(1, times), "deadline": 10_000, "suppress_health_check": list(HealthCheck)}
    return settings(derandomize=not times, database=None, **limits)


def assert_finds(error_type, test, **fixtures):
    """Shows that a property test catches the fault that the caller has planted, by failing with `error_type`.

    The test must draw its values from an argument `data`. Its first failure ends the search, and is not shrunk.
    """

    # A wrong call would raise a TypeError too, so the arguments are checked first.
    inspect.signature(test.hypothesis.inner_test).bind(data=None, **fixtures)

    @settings(examples(1000), phases=[Phase.generate], report_multiple_bugs=False)
    @given(data=st.data())
    def search(data):
        test.hypothesis.inner_test(data=data, **fixtures)

    with pytest.raises(error_type):
        search()


def places(value, path=()):
    """Yields the path of every value in a JSON document. Only the first three items of a list count."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value[:3])
    else:
        children = ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def damaged(data, document, values=VALUES):
    """Gives a copy of a document with one value replaced, at any depth."""
    *path, key = data.draw(st.sampled_from(list(places(document))))
    changed = copy.deepcopy(document)
    parent = changed
    for step in path:
        parent = parent[step]
    parent[key] = data.draw(values)
    return changed
