"""Weights, their packed layouts, and the ops that run on them."""
