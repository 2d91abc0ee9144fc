"""Remembers how `apply` has changed the API keys since the first gateway started. Keys are digests with labels.

Every gateway applies the same changes to the keys that it was started with, so a revoked key is refused by all.
"""

from collections.abc import Mapping
from typing import NamedTuple

from quantmesh_infer.control.ray import records

_KEY = "settings/api-keys"


class KeyRecord(NamedTuple):
    # These are the keys of the mesh as they are now.
    current: dict[str, str]
    # `apply` has put these in force, and has revoked the others.
    added: dict[str, str]
    revoked: list[str]


def read() -> KeyRecord:
    return KeyRecord(*records.get_json(_KEY) or ({}, {}, []))


def start_with(keys: Mapping[str, str]) -> None:
    """Records the keys of a new first gateway. Those that an earlier one was given by `apply` no longer count."""
    records.put_json(_KEY, KeyRecord(dict(keys), {}, sorted(set(read().revoked) - keys.keys())))


def replace_by(keys: Mapping[str, str]) -> None:
    before = read()
    revoked = {*before.revoked, *before.current} - keys.keys()
    records.put_json(_KEY, KeyRecord(dict(keys), dict(keys), sorted(revoked)))
