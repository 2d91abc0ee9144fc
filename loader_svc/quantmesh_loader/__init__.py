"""Turns checkpoints into kernel-ready entries of the shard store."""
