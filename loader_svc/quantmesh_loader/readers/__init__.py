"""Reads a model's files into a `Checkpoint`. `reading.py` is the entry point.

`gguf/` and `hf/` read only headers. GGUF metadata is first translated into the keys of config.json, so one module in
`families/` serves both. `binding.py` then matches the stored tensors to those that the model needs.

Rows are read only on demand, as a `QuantWeight`, which holds every format without loss. The columns of an act-order
matrix are sorted by group, and its input is permuted to match.
"""
