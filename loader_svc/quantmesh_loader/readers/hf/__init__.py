"""Reads folders in the Hugging Face layout."""
