"""Small operations that several kernels share, and the assembly, each piece with its imitation for the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from quantmesh_kernels.gpu import device

INTERPRETED = tl.constexpr(device.INTERPRETED)
_FMA = "{{.reg .b32 a,b; mov.b32 a,{{$2,$2}}; mov.b32 b,{{$3,$3}}; fma.rn.{}x2 $0,$1,a,b;}}"
_FMA_BFLOAT16 = tl.constexpr(_FMA.format("bf16"))
_FMA_FLOAT16 = tl.constexpr(_FMA.format("f16"))


@triton.jit
def operand(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Gives `x` as `TYPE`, ready for arithmetic. The interpreter's bfloat16 arithmetic is wrong, so it gets float32."""
    if INTERPRETED and tl.bfloat16 == TYPE:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(TYPE)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, operand(x, pointers.dtype.element_ty), mask)


@triton.jit
def let_next_start(FEATURES: tl.constexpr) -> None:
    """Lets the next kernel start, once every program of this one has come here."""
    if FEATURES.early_launch and not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def await_inputs(FEATURES: tl.constexpr) -> None:
    """Waits until the kernel before has ended. Until then, a program may only read weights and the batch."""
    if FEATURES.early_launch and not INTERPRETED:
        gdc_wait()


@triton.jit
def await_product(sums: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """Makes a loop wait for its product, by using the sums.

    Otherwise Triton leaves a wgmma running while the next step overwrites the registers that hold its left operand,
    and results are wrong now and then.
    """
    if FEATURES.tensor_cores == "wgmma" and not INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, True, 1)
    return sums


@triton.jit
def arrives_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Tells whether all other parts of a sum have stored their shares. Adding those in order keeps it repeatable."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def split_pairs(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Reads each word as two 16-bit floats, along a new last axis."""
    if not INTERPRETED:
        low, high = tl.inline_asm_elementwise("mov.b32 {$0,$1},$2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1)
        return tl.join(low, high).to(TYPE, bitcast=True)
    elif tl.bfloat16 == TYPE:
        return tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        return tl.join(pairs, pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def fma_pairs(pairs: tl.tensor, factor: tl.tensor, addend: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Multiplies and adds both 16-bit floats of each word in one instruction. The compiler by itself takes three."""
    if not INTERPRETED:
        ASSEMBLY: tl.constexpr = _FMA_BFLOAT16 if tl.bfloat16 == TYPE else _FMA_FLOAT16
        operands = [pairs, factor.to(TYPE), addend.to(TYPE)]
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r,h,h", operands, tl.int32, True, 1)
    else:
        products = split_pairs(pairs, TYPE).to(tl.float32) * tl.expand_dims(operand(factor, TYPE), -1)
        results = operand(products + tl.expand_dims(operand(addend, TYPE), -1), TYPE)
        if tl.bfloat16 == TYPE:
            low, high = tl.split(results.to(tl.int32, bitcast=True) >> 16)
        else:
            low, high = tl.split(results.to(tl.int16, bitcast=True).to(tl.int32))
        return low & 0xFFFF | high << 16


@triton.jit
def shuffle_bytes(first: tl.tensor, second: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Picks four of the eight bytes of two words. The four low nibbles of `selectors` are their indexes, below 8."""
    if not INTERPRETED:
        operands = [first, second, selectors]
        return tl.inline_asm_elementwise("prmt.b32 $0,$1,$2,$3;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        picked = selectors * 0
        for byte in tl.static_range(4):
            index = selectors >> 4 * byte & 7
            picked |= (tl.where(index < 4, first, second) >> index % 4 * 8 & 0xFF) << 8 * byte
        return picked


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)
