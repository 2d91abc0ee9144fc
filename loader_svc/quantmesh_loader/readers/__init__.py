"""Reads a model's files into a `Checkpoint`."""
