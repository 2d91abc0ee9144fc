"""Property tests are seeded and quick, unless QUANTMESH_FUZZ asks for that many times the examples, at random."""

import copy
import os

from hypothesis import HealthCheck, settings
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


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    for key, each in inner:
        yield (*path, key)
        yield from places(each, (*path, key))


def damaged(data, document, values=VALUES):
    """A copy with one value replaced, at any depth."""
    *path, key = data.draw(st.sampled_from(list(places(document))))
    holder = changed = copy.deepcopy(document)
    for step in path:
        holder = holder[step]
    holder[key] = data.draw(values)
    return changed
