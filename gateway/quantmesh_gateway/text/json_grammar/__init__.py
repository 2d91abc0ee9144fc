"""From a JSON schema to the grammar of its values. `schemas.py` is the way in, and runs in the sandbox.

llguidance has a compiler for schemas, but its objects take their keys in one order and its strings lack some escapes.
So this package writes most of the grammar itself, and leaves only the rest to that compiler.
"""
