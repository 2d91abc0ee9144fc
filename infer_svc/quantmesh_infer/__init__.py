"""Runs models: the decoder, its scheduler, and the workers that Ray places."""
