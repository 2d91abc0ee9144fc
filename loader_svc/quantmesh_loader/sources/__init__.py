"""Finds a model's files, on disk or on the Hub."""
