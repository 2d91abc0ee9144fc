"""The `triton` back end. `step.compile_step` is the way in."""
