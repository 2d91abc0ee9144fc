"""A thinking block's signature. It proves nothing here, but carries a thought that the client asked not to be shown."""

import base64
from typing import Any

from quantmesh_protos.errors import invalid

# The prefix also keeps a signature from being empty, which would make clients drop its block.
_PREFIX = "quantmesh:"


def sign(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: Any, field: str) -> str:
    """Reads the thought in a signature. Another server's signature holds nothing that can be read."""
    if not isinstance(signature, str) or not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid(field, "a thinking block's signature was changed") from None
