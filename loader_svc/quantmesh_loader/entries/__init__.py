"""Plans and writes the entries of the shard store."""
