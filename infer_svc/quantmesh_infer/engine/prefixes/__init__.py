"""Keeps a model's full pages and state snapshots in the node's store, where they outlive its workers.

`store.py` is what the cache manager sees. Each rank has its own files: `identity.py` names them, `rank_blocks.py`
copies between them and the cache, and `writer.py` does the writing off the step's path.
"""
