"""The KV cache and recurrent states: their layout and sizes, and which sequence holds which page or slot.

The decoder declares each layer's cache, and every size follows from those declarations. `layout.py` sorts them into
groups, `sizing.py` and `planning.py` fit them into memory, and `manager.py` gives their pages to sequences.
`matching.py` finds a cached prefix, and `blocks.py` says what is asked of the store. Nothing here touches a tensor.
"""
