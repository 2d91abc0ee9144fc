"""From logits to tokens.

A request's `LogitsProcessor` describes each token's `Draw`: its penalties, its grammar's mask, its settings and its
noise. `sampler.py` carries a draw out on the host, and the GPU back end does so on the device, so every sampling
feature is described once for both.
"""
