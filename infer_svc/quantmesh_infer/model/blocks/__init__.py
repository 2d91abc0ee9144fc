"""Each kind of block, described in `Ops`. The loader has a function for each that lists its tensors."""
