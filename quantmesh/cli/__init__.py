"""The command line: its commands, flags and reports. What the commands drive is in `quantmesh.mesh`, or beside it.

A command imports its heavy modules inside its function, so that help and errors in flags come at once.
"""
