"""Runs a model over some text, forward and backward, to learn which errors in its weights would matter.

The loader cannot run a model, so it calls `gather.gather` through an entry point. That runs the ordinary decoder, one
layer at a time, on a differentiable form of the reference back end. For each matrix it records two things: the factors
of its input's covariance, in which a token is weighted by its gradient, and each row's mean squared gradient. Their
product estimates the KL divergence that a rounding error adds.

The statistics describe the dense model, and not the layers that have been rounded so far. So one run serves every
size of quantization, and the loader can still round any band of rows by itself, on demand.
"""
