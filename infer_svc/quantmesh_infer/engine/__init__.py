"""Generates tokens: the step loop, its scheduler and caches, sampling, and the back ends. It imports no Ray."""
