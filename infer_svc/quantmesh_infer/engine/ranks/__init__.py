"""How the ranks of a replica meet, and how a batch reaches them.

Rank 0 schedules and samples, and the others repeat its commands.

With tensor parallelism, the ranks of a stage all-reduce after attention and after the MLP, through a communicator
inside the native step. Each writes its part to a slot, and all sum the slots in rank order, so the logits stay
bit-identical at one rank count. On one machine the slots are shared memory. Across machines, a `torch.distributed`
all-gather fills them. GPUs reduce through NCCL.

With pipeline parallelism, each stage has a range of the layers, and the stages' first ranks form a ring. A batch leaves
rank 0, gains the residual in stage 1, and comes back for the last layers. Every stage runs the commands in the order in
which rank 0 has given them, so several batches can be on their way, and a later one may read what an earlier one
writes.
"""
