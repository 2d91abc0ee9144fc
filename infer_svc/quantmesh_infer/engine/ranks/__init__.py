"""Tensor parallelism: how the ranks of a replica meet, and how a batch reaches them.

Rank 0 schedules and samples, and broadcasts each batch to the others. The ranks all-reduce after attention and after
the MLP, through a communicator inside the native step. Each writes its part to a slot, and all sum the slots in rank
order, so the logits stay bit-identical at one rank count. On one machine the slots are shared memory. Across machines,
a `torch.distributed` all-gather fills them. GPUs reduce through NCCL.
"""
