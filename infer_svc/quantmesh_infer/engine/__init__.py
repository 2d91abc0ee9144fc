"""Generates tokens. It imports no Ray and no server.

`interface.py` is all that callers know of an engine, and `factory.py` opens one. Start reading at `native_engine.py`,
whose step schedules (`scheduler.py`, `cache/`, `speculation/`), runs the model (`model_runner.py`, `backends/`,
`ranks/`), samples (`sampling/`) and commits.
"""
