"""From a JSON schema to the grammar of its values. `schemas.py` is the way in."""
