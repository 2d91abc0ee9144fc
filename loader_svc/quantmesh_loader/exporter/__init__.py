"""Writes a model as a compressed-tensors checkpoint, without changing a weight."""
