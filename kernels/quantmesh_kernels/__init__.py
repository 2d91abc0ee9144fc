"""Weights, their packing, and the ops that a model is described in, with three back ends for them.

`cpu.py` records a description and runs each step in one native call. `gpu/` records it as Triton launches.
`reference.py` runs it eagerly in torch. Python holds the policy, and the C++ in `kernels/csrc/` holds the arithmetic;
`csrc/kernels.h` explains its design.
"""
