"""Writes GGUF files. What is written is read back and compared, so nothing is lost in silence."""
