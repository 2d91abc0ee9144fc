"""Checks the Triton kernels and a whole model against the reference, and times both, on Llama-8B's shapes.

With TRITON_INTERPRET=1 it goes through the same steps on toy shapes. That tests the script, and its times mean nothing.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import triton

from quantmesh_infer.model.decoder import Decoder
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels import reference
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.gpu.device import INTERPRETED, Device, open_device
from quantmesh_kernels.gpu.matrices import upload
from quantmesh_kernels.gpu.product import multiply_each
from quantmesh_kernels.gpu.step import compile_step
from quantmesh_kernels.ops import Linear, StepConfig
from quantmesh_kernels.packing import PackedWeight, pack
from quantmesh_kernels.weight import BFLOAT16, Grouped, QuantWeight, minifloat_table
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

HIDDEN, MLP, KEYS, HEAD, VOCABULARY, LAYERS = (
    (128, 64, 64, 64, 64, 1) if INTERPRETED else (4096, 14336, 1024, 128, 128256, 32)
)
BATCHES, PROMPT, ROUNDS = ((2,), 4, 1) if INTERPRETED else ((1, 16, 512), 512, 21)
BEYOND_CACHE = 1 if INTERPRETED else 300e6  # bytes that each timed round reads
# Relative errors. A product rounds its weights to bfloat16, and a model does that some 200 times in a row.
PRODUCT_BOUND, MODEL_BOUND = 8e-3, 5e-2

rng = np.random.default_rng(0)


def random_weight(kind: str, rows: int, columns: int) -> QuantWeight:
    def level(size: int, mean: float, dtype: np.typing.DTypeLike) -> Grouped:
        return Grouped((rng.uniform(0.8, 1.2, (rows, -(-columns // size))) * mean).astype(dtype), size)

    bits = {"Q6_K": 6, "Q8_0": 8, "FP8": 8}.get(kind, 4)
    codes, step = rng.integers(1, 1 << bits, (rows, columns), np.uint8), 3.5 / 2**bits * columns**-0.5
    if kind == "FP8":
        return QuantWeight(codes, 8, (level(columns, step, np.float32),), table=minifloat_table(4, 3))
    if kind in ("int4", "Q8_0"):
        scale = level(128, step, BFLOAT16) if kind == "int4" else level(32, step, np.float16)
        return QuantWeight(codes, bits, (scale,), 1 << bits - 1)
    if kind == "Q6_K":
        return QuantWeight(codes, 6, (level(16, 64, np.int8), level(256, step / 64, np.float16)), 32)
    scales, minimums = ((level(32, 40, np.uint8), level(256, each / 40, np.float16)) for each in (step, 8 * step))
    return QuantWeight(codes, 4, scales, minimum=minimums)


def check(what: str, actual: torch.Tensor, expected: torch.Tensor, bound: float) -> float:
    error = float((actual.float() - expected).norm() / expected.norm())
    if not error < bound:
        sys.exit(f"{what}: a relative error of {error:.2g}, where the bound is {bound}")
    return error


def seconds(*calls: Callable[[], object]) -> list[float]:
    """The median of each. They take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if not INTERPRETED:
                torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def each_of(*rivals: Sequence[Callable[[], object]]) -> list[float]:
    """The seconds of one call of each rival, whose calls read separate copies. A graph hides the cost of launching."""

    def capture(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
        def run() -> None:
            for call in calls:
                call()

        if INTERPRETED:
            return run
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return graph.replay

    repeated = [list(calls) * (1 if INTERPRETED else 8) for calls in rivals]
    return [total / len(calls) for total, calls in zip(seconds(*map(capture, repeated)), repeated, strict=True)]


def copies(size: int) -> range:
    return range(int(-(-BEYOND_CACHE // size)))


def time_products(device: Device, kind: str, rows: int, columns: int, bandwidth: float) -> None:
    weight = random_weight(kind, rows, columns)
    packed, exact = pack(weight, "cuda"), device.upload(weight.dequantize())
    ours = [upload(device, [Linear(packed)]) for _ in copies(packed.nbytes)]
    dense = [exact.bfloat16().T for _ in copies(exact.nbytes // 2)]
    theirs = []
    if kind == "int4" and not INTERPRETED:
        pairs = device.upload(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2])
        scales = device.upload(weight.scale[0].values).T
        levels = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
        theirs = [(torch._convert_weight_to_int4pack(pairs, 8), 128, levels.clone()) for _ in ours]
    for batch in BATCHES:
        x = torch.randn(batch, columns, device=device.place).bfloat16()
        what, expected = f"{kind} | {rows} x {columns} | {batch}", x.float() @ exact.T
        error = check(what, multiply_each(device, ours[0], x)[0], expected, PRODUCT_BOUND)
        rivals: list[list[Callable[[], object]]] = [
            [functools.partial(multiply_each, device, stacks, x, torch.bfloat16) for stacks in ours],
            [functools.partial(torch.matmul, x, matrix) for matrix in dense],
            [functools.partial(torch._weight_int4pack_mm, x, *each) for each in theirs],
        ]
        own, *others = each_of(*(calls for calls in rivals if calls))
        ratios = " | ".join([*(f"{other / own:.2f}" for other in others), ""][:2])
        print(
            f"| {what} | {error:.1e} | {own * 1e6:.1f} | {packed.nbytes / own / bandwidth:.0%} | {ratios} |", flush=True
        )


def decoder(matrices: dict[str, PackedWeight], own_copies: bool) -> Decoder:
    """Every layer has the same values, so that the reference dequantizes them once."""
    norm = ModelSpec.Norm(epsilon=1e-5)
    attention = ModelSpec.Attention(head_size=HEAD, scale=HEAD**-0.5, rope=0)
    layer = ModelSpec.Layer(attention=attention, mlp=ModelSpec.Mlp(gated=True), mixer_norm=norm, mlp_norm=norm)
    spec = ModelSpec(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        layers=[layer] * LAYERS,
        final_norm=norm,
        ropes=[ModelSpec.Rope(frequencies=5e5 ** -(np.arange(0, HEAD, 2) / HEAD), magnitude=1)],
        tied_embedding=True,
        embedding_scale=HIDDEN**0.5 * 4,
    )
    named = {
        f"layers.{i}.{role}": replace(each) if own_copies else each
        for i in range(LAYERS)
        for role, each in matrices.items()
    }
    norms = [f"layers.{i}.{role}_norm" for i in range(LAYERS) for role in ("mixer", "mlp")]
    vectors = dict.fromkeys([*norms, "final_norm"], np.ones(HIDDEN, np.float32))
    index = Manifest(spec=spec)
    index.shards.add().tensors["embedding"].layout = matrices["embedding"].layout
    return Decoder(spec, Shard(named | {"embedding": matrices["embedding"]}, vectors, index), 8192)


def time_model(device: Device, bandwidth: float) -> None:
    heights = {
        "embedding": VOCABULARY,
        "query": HIDDEN,
        "key": KEYS,
        "value": KEYS,
        "output": HIDDEN,
        "gate": MLP,
        "up": MLP,
    }
    matrices = {role: pack(random_weight("int4", rows, HIDDEN), "cuda") for role, rows in heights.items()}
    matrices["down"] = pack(random_weight("int4", HIDDEN, MLP), "cuda")
    size = LAYERS * sum(each.nbytes for each in matrices.values()) - (LAYERS - 1) * matrices["embedding"].nbytes
    pages = np.arange(16 * (PROMPT // 16 + 1)).reshape(16, -1).tolist()
    tables = [[PageTable(own)] for own in pages]
    settings = StepConfig(PROMPT, 16 * len(pages[0]), "bfloat16")
    step, exact = (
        compile_step(decoder(matrices, True), settings, device),
        reference.compile_step(decoder(matrices, False), settings),
    )

    tokens, short = rng.integers(VOCABULARY, size=PROMPT).tolist(), min(PROMPT, 40)
    errors = [
        check("logits", torch.tensor(step(batch)["logits"]), torch.tensor(exact(batch)["logits"]), MODEL_BOUND)
        for batch in (
            make_batch(tokens[:short], [Segment(0, short, tables[0])], range(short)),
            make_batch(
                tokens[:3], [Segment(short, 1, tables[0]), Segment(0, 1, tables[1]), Segment(0, 1, tables[2])], range(3)
            ),
        )
    ]
    print(
        f"\nLogits of the int4 model: a relative error of {errors[0]:.1e} in a prompt, and {errors[1]:.1e} in decoding"
    )
    batches = {"Prefill": make_batch(tokens, [Segment(0, PROMPT, tables[0])], [PROMPT - 1])}
    for count in BATCHES[:2]:
        for own in tables[:count]:
            step(make_batch(tokens, [Segment(0, PROMPT, own)], [0]))
        batches[f"Decode of {count}"] = make_batch(
            tokens[:count], [Segment(PROMPT, 1, own) for own in tables[:count]], range(count)
        )
    for (name, batch), took in zip(
        batches.items(), seconds(*(functools.partial(step, b) for b in batches.values())), strict=True
    ):
        print(f"{name}: {len(batch['tokens']) / took:.0f} tokens/s, {size / took / bandwidth:.0%} of a copy's rate")


def main() -> None:
    if not (INTERPRETED or torch.cuda.is_available()):
        sys.exit("This needs a GPU, and a CUDA or ROCm build of torch")
    device = open_device("bfloat16")
    source, target = device.empty(2, int(BEYOND_CACHE))
    bandwidth = 2 * source.nbytes / each_of([functools.partial(target.copy_, source)])[0]
    name = "The interpreter" if INTERPRETED else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print(
        "| Format | Shape | Batch | Error | Microseconds | Of a copy's rate | Times dense | Times torch's int4 |\n"
        + "|---" * 8
        + "|"
    )
    for shape in ((HIDDEN + 2 * KEYS, HIDDEN), (HIDDEN, HIDDEN), (MLP, HIDDEN), (HIDDEN, MLP)):
        time_products(device, "int4", *shape, bandwidth)
    for kind in ("Q4_K", "Q6_K", "Q8_0", "FP8"):
        time_products(device, kind, MLP, HIDDEN, bandwidth)
    time_model(device, bandwidth)


if __name__ == "__main__":
    main()
