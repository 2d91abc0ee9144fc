"""Runs a model over some text, forward and back, to learn which errors in its weights would matter."""
