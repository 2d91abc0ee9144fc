"""Writes the grammar that holds a reply to its format, its tools and its schema."""
