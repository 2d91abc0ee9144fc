"""The vocabulary in which the modules of `families/` describe their models.

A family turns a config into a `ModelSpec`, with the readers in `config.py` and `rope.py`. Each layer of that names its
mixer (attention, or a recurrent block in its place), its feed-forward parts and its norms, with their own sizes.

From a `ModelSpec`, `tensors.py` lists a `TensorSpec` for each tensor: what it is, how it is split among ranks, and
whether it may be quantized. Rounding and sharding ask those, and never look at a tensor's name. A tensor's "role" is
its job within a layer, such as "query" or "expert_down"; `names.py` maps roles to the modules of a checkpoint.
"""
