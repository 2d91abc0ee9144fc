"""The decoder and its blocks, over a shard that is mapped from the store."""
