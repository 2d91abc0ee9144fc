"""Starts, watches and restarts replicas.

The controller uses `manager.py`, which gives each replica a `supervisor.py`. A supervisor is a loop of three steps:
start the workers (`startup.py`), watch them until one is lost (`health.py`), and record why (`failure_reports.py`).
"""
