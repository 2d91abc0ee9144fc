"""Quantization settings, and rounding at load."""
