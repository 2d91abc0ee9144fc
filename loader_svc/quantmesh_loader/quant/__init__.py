"""Quantization settings, and the rounding of dense weights at load.

`recipe.py` layers the settings and their overrides, and `quantize.py` applies them to a checkpoint. Integer weights are
rounded to nearest by `rounding.py`, or with calibration's statistics by `feedback.py`. `auto.py` chooses a scheme for
each matrix within a budget, and `rotation.py` the matrices that are rotated first. Rounding is lazy: it happens when a
band of a tensor's rows is read.
"""
