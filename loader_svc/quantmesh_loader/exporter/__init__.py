"""Writes a model as a checkpoint's folder or a GGUF file, without changing a weight."""
