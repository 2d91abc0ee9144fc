"""The forms in which API keys are given. Beyond the options, a key is known only by its digest and its label."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from quantmesh_protos.errors import invalid

_LABEL = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)
_JSON_OPENING = re.compile(r'\s*[\[{]\s*"')


def check_key(value: Any, option: str) -> str:
    """Accepts a key that an HTTP header can carry. The error leaves the value out, since it is a secret."""
    if not isinstance(value, str):
        raise invalid(option, "give a key as text; in YAML, put quotes around it")
    if not re.fullmatch(r"[!-~]+", value.strip()):
        raise invalid(option, "it should be printable ASCII characters, with no spaces")
    return value.strip()


def parse_keys(given: Any) -> dict[str, str] | None:
    """Reads one key, a list of them, or a mapping from labels to keys, which may also be written as JSON.

    A key without a label gets one from its place in the list, since a digest in a log would let a weak key be guessed.
    """
    if given is None:
        return None
    if isinstance(given, list | tuple) and len(given) == 1:
        [given] = given
    if isinstance(given, str) and _JSON_OPENING.match(given):
        given = _parse_json(given)
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        given = {f"key-{place}": key for place, key in enumerate(listed, start=1)}
    if not all(isinstance(label, str) and _LABEL.fullmatch(label) for label in given):
        raise invalid("api_key", "a label is text of up to 64 letters, digits and . @ _ -")
    keys = {label: check_key(key, "api_key") for label, key in given.items()}
    if not keys:
        raise invalid("api_key", "it is empty; give a key, or leave it out")
    if len(set(keys.values())) < len(keys):
        raise invalid("api_key", "one key is given twice")
    return keys


def digest_key(key: bytes) -> str:
    return hashlib.sha256(b"quantmesh API key " + key).hexdigest()


def labels_by_digest(keys: Mapping[str, str] | None) -> dict[str, str]:
    return {digest_key(key.encode()): label for label, key in (keys or {}).items()}


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise invalid("api_key", 'it is not valid JSON; write {"LABEL": "KEY", ...}') from None
