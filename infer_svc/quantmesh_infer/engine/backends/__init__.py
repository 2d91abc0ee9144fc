"""The CPU and GPU back ends, and the choice and checks of a device.

`interface.py` says what a back end is, and `devices.py` chooses one. A driver or a compiler can crash or hang, so
`gpu_probe.py` first runs `gpu_check.py` in a child process. `gpu.py` then compiles and checks the model's own kernels.
"""
