"""The `triton` back end. Importing any of its modules imports torch and Triton.

`recorder.py` records a description as a list of launches. `gpu_tiles.py` cuts any format into tiles of 16 rows by 256
columns, which hold their codes and scales in the order in which a warp's lanes need them, so weights go from memory
straight to registers. `dequantize.py` decodes a tile, and is compiled for each layout. On NVIDIA's cards it reads a
masked code as a subnormal 16-bit float, so one AND and one packed FMA give two weights.

`product.py` chooses a kernel by the tokens in a step:

    Up to 4     `multiply_few`. A program has 16 rows, and its warps split the columns. Memory is the limit, so each
                load starts a step early.
    Up to 768   `multiply_many`. The weights are the left operand, which tensor cores read from registers, so each is
                decoded once for up to 128 tokens.
    More        cuBLAS, on weights that are expanded into a scratch buffer. Expanding then costs less than cuBLAS gains.

- With few tiles, each sum is split along the columns. The part that ends last adds them up in order, so results repeat.
  Attention splits a long context too, and cuts heads wider than 256 into slices.
- Neighbouring matrices of one layout are stacked, so Q, K and V take one launch, and so do all of a layer's experts.
  Gate and up are interleaved, so one lane has both. Two small kernels pick the experts and sort the tokens by them, so
  no shape depends on the routing.
- A dense layer decodes in seven launches. For one or two tokens it takes five: the product before a norm writes sums of
  squares, and the one after it applies the factor. From Hopper on, a kernel starts while the one before it ends.
- The residual stays in float32. Only the operands of products are rounded to 16 bits.
- Batches of up to 512 tokens are padded to a few sizes. A shape's first batch runs as it is, and its second is captured
  as a CUDA graph. Padding writes its recurrent states to a spare slot. Ranks reduce through NCCL.
- `sampling.py` applies penalties and masks, samples, and scores on the device. The engine can therefore launch the next
  step before it has read those tokens, and the device fills them in.
- Triton can leave a `wgmma` running into a loop's next step, which overwrites the registers that hold its weights. So
  each loop uses its sums before it goes on, and `tests/gpu/sass.py` looks for that hazard in the compiled code.
- `model_check.py` compiles a model's kernels on all cores, from the plan of its entry, and checks their results.
"""
