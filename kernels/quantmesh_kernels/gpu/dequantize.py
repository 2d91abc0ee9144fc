"""Reads tiles of any layout into registers, and makes weights of them. `gpu_tiles.py` draws a tile and names its axes.

The loads are shaped so that each lane gets just the words that it will give to the tensor cores, and `decode` only
renames axes. A `tl.arange`, a load or a run-time scalar in `decode` would send the weights through shared memory.
"""

import triton
import triton.language as tl

from quantmesh_kernels.gpu.instructions import fma_pairs, operand, shuffle_bytes, split_pairs


@triton.constexpr_function
def shortfall(L: tl.constexpr, TYPE: tl.constexpr, FEATURES: tl.constexpr) -> float:
    """Gives the factor by which the results of `decode` are too small. The caller multiplies its sums by it.

    Read as a 16-bit float, a masked code is a subnormal: in bfloat16, the code times 2 ** -133. A scale that made up
    for all of that would overflow. With these factors, scales may reach 65,536 in bfloat16 and 512 in float16.
    """
    if not (L.fits_pairs and FEATURES.assembly):
        return 1.0
    return {"bf16": 2.0**21, "fp16": 4.0}.get(TYPE.name, 1.0)


@triton.jit
def _load(pointers: tl.tensor, tile: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    if tile_count is None:
        return tl.load(pointers, eviction_policy="evict_first")
    else:
        return tl.load(pointers, tile < tile_count, 0, eviction_policy="evict_first")


@triton.jit
def _fetch_field(
    first_tile: tl.tensor,
    half: tl.tensor,
    tile_count: tl.tensor,
    HALVES: tl.constexpr,
    TILES: tl.constexpr,
    GAP: tl.constexpr,
    L: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Gives `[(run, tile, lane), i]`. A *run* is four words for each lane, or for a field of one bit four halves."""
    FIELD: tl.constexpr = L.tile.fields[INDEX]
    RUNS_IN_HALF: tl.constexpr = (FIELD.width + 1) // 2
    index = tl.arange(0, HALVES * RUNS_IN_HALF * TILES * 32)[:, None]
    tile = index // 32 % TILES
    run = half * RUNS_IN_HALF + index // (32 * TILES)
    if FIELD.width == 1:
        starts = (first_tile + tile * GAP + FIELD.start).to(tl.pointer_type(tl.uint16))
    else:
        starts = first_tile + tile * GAP + FIELD.start
    # Each term is added to the pointer by itself, so that the constant ones become offsets within the instruction.
    return _load(starts + index % 32 * 4 + run * 128 + tl.arange(0, 4), tile, tile_count)


@triton.jit
def _fetch_plane(
    first_tile: tl.tensor,
    half: tl.tensor,
    tile_count: tl.tensor,
    HALVES: tl.constexpr,
    TILES: tl.constexpr,
    GAP: tl.constexpr,
    BY_LANE: tl.constexpr,
    L: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Gives `[(tile, r, c), j]`. An axis along which the words do not differ has one entry, unless c is `BY_LANE`."""
    PLANE: tl.constexpr = L.tile.planes[INDEX]
    COPIES: tl.constexpr = 4 if BY_LANE or PLANE.span < 128 else 1
    index = tl.arange(0, TILES * 8 * COPIES)[:, None]
    tile = index // (8 * COPIES)
    if PLANE.span == 256:
        within = index // COPIES % 8 + tl.arange(0, 1)
    else:
        within = index % (8 * COPIES) // (COPIES * PLANE.span // 128) * 2 + half + tl.arange(0, HALVES)
    return _load(first_tile + tile * GAP + within + PLANE.start, tile, tile_count)


@triton.jit
def fetch(
    first_tile: tl.tensor,
    half: tl.tensor,
    tile_count: tl.tensor,
    HALVES: tl.constexpr,
    TILES: tl.constexpr,
    GAP: tl.constexpr,
    BY_LANE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """Loads `HALVES` halves, from j = `half` on, of `TILES` tiles that lie `GAP` words apart. Each warp gets one tile.

    Tiles from `tile_count` on, if that is given, hold zeros. `BY_LANE` is for words that go straight into registers.
    """
    fields: tl.tuple = ()
    for index in tl.static_range(len(L.tile.fields)):
        fields += (_fetch_field(first_tile, half, tile_count, HALVES, TILES, GAP, L, index),)
    planes: tl.tuple = ()
    for index in tl.static_range(len(L.tile.planes)):
        planes += (_fetch_plane(first_tile, half, tile_count, HALVES, TILES, GAP, BY_LANE, L, index),)
    return fields, planes


@triton.jit
def _shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    if LEFT >= 0:
        return words << LEFT
    else:
        return words >> -LEFT


@triton.jit
def _field_bytes(
    fields: tl.tuple, HALVES: tl.constexpr, TILES: tl.constexpr, L: tl.constexpr, INDEX: tl.constexpr, ODD: tl.constexpr
) -> tl.tensor:
    """Gives `[j, tile, r, c, i, h]`, with the field of the codes n = ODD and ODD + 2 at its place in each byte."""
    FIELD: tl.constexpr = L.tile.fields[INDEX]
    words = fields[INDEX]
    if FIELD.width == 8:
        even, odd = tl.split(words.reshape(HALVES, 2, 2, TILES, 8, 4, 4).permute(0, 3, 4, 5, 6, 1, 2))
        return odd if ODD else even
    elif FIELD.width == 4:
        return words.reshape(HALVES, 2, TILES, 8, 4, 4).permute(0, 2, 3, 4, 5, 1) >> 4 * ODD & 0x0F0F0F0F
    else:
        words = words.to(tl.int32).reshape(HALVES, TILES, 8, 4, 4)
        if FIELD.width == 1:
            words |= words << 12
        LEFT: tl.constexpr = FIELD.low - FIELD.width * ODD
        MASK: tl.constexpr = ((1 << FIELD.width) - 1 << FIELD.low) * 0x01010101
        return tl.join(_shifted(words, LEFT), _shifted(words, LEFT - 2 * FIELD.width)) & MASK


@triton.jit
def _code_bytes(
    fields: tl.tuple, HALVES: tl.constexpr, TILES: tl.constexpr, L: tl.constexpr, ODD: tl.constexpr
) -> tl.tensor:
    codes = _field_bytes(fields, HALVES, TILES, L, 0, ODD)
    for index in tl.static_range(1, len(L.tile.fields)):
        codes |= _field_bytes(fields, HALVES, TILES, L, index, ODD)
    return codes


@triton.jit
def _minifloat(code: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Puts the fields into a float32's. A product then corrects the exponent's bias, for subnormals too."""
    sign = code >> EXPONENT + MANTISSA << 31
    magnitude = (code & (1 << EXPONENT + MANTISSA) - 1) << 23 - MANTISSA
    return (sign | magnitude).to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << EXPONENT - 1))


@triton.jit
def _plane_halves(words: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Gives `[j, tile, r, c, 1, h]`, with each row's 16 bits at the bottom of a word."""
    # The join comes first: only then does Triton 3.9 give each lane four neighbouring weights, as a tile does.
    halves = tl.join(words, words >> 16)
    return halves.reshape(TILES, 8, words.shape[0] // (8 * TILES), words.shape[1], 1, 2).permute(3, 0, 1, 2, 4, 5)


@triton.constexpr_function
def _level_dtype(L: tl.constexpr, NAME: tl.constexpr) -> str:
    return str(getattr(L.tile, NAME).dtype)


@triton.constexpr_function
def _level_byte(L: tl.constexpr, NAME: tl.constexpr, SECOND: tl.constexpr) -> int:
    """Finds a level's value for the first 16 of a lane's columns, or for the second."""
    level = getattr(L.tile, NAME)
    size = {"float32": 4, "float16": 2, "bfloat16": 2}.get(level.dtype, 1)
    return int(level.byte + size if SECOND and level.span == 16 else level.byte)


@triton.jit
def _level(
    planes: tl.tuple, TILES: tl.constexpr, L: tl.constexpr, NAME: tl.constexpr, SECOND: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = _level_dtype(L, NAME)
    BYTE: tl.constexpr = _level_byte(L, NAME, SECOND)
    bits = _plane_halves(planes[BYTE // 2], TILES) >> 8 * (BYTE % 2)
    if DTYPE == "float32":
        return (bits & 0xFFFF | _plane_halves(planes[BYTE // 2 + 1], TILES) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        return (bits << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e8m0fnu":
        return ((bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        return _minifloat(bits & 0xFF, 4, 3)
    elif DTYPE == "int8":
        return bits.to(tl.int8).to(tl.float32)
    else:
        tl.static_assert(DTYPE == "uint8")
        return bits.to(tl.uint8).to(tl.float32)


@triton.jit
def _scale(
    planes: tl.tuple, TILES: tl.constexpr, L: tl.constexpr, SECOND: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    """Gives the scale times a factor. The factor joins any coarse level, which has fewer values."""
    factor = _level(planes, TILES, L, "scale1", SECOND) * FACTOR if L.tile.scale1.span else FACTOR
    return _level(planes, TILES, L, "scale0", SECOND) * factor


@triton.jit
def _minimum(
    planes: tl.tuple, TILES: tl.constexpr, L: tl.constexpr, SECOND: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    factor = _level(planes, TILES, L, "minimum1", SECOND) * FACTOR if L.tile.minimum1.span else FACTOR
    return _level(planes, TILES, L, "minimum0", SECOND) * factor


@triton.jit
def _plain_weights(
    codes: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    TILES: tl.constexpr,
    L: tl.constexpr,
    TYPE: tl.constexpr,
    SECOND: tl.constexpr,
) -> tl.tensor:
    """Computes the weights of one n in float32, as `QuantWeight` defines them."""
    codes = tl.join(codes >> 8 * SECOND & 0xFF, codes >> 16 + 8 * SECOND & 0xFF)
    if L.exponent_bits:
        values = _minifloat(codes, L.exponent_bits, L.bits - 1 - L.exponent_bits) * L.table_factor
    elif L.has_table:
        values = tl.load(table + codes)
    else:
        values = codes.to(tl.float32)
    if L.tile.zero.span:
        values -= tl.expand_dims(_level(planes, TILES, L, "zero", SECOND), -1)
    else:
        values -= L.zero
    values *= tl.expand_dims(_scale(planes, TILES, L, SECOND, 1.0), -1)
    if L.tile.minimum0.span:
        values -= tl.expand_dims(_minimum(planes, TILES, L, SECOND, 1.0), -1)
    return operand(values, TYPE)


@triton.jit
def _look_up_bytes(selectors: tl.tensor, L: tl.constexpr, FIRST_WORD: tl.constexpr) -> tl.tensor:
    """Gives one byte of the table's entry for each of four codes, which are the low nibbles of `selectors`."""
    words: tl.tuple = ()
    for index in tl.static_range(4):
        words += (tl.full(selectors.shape, L.table_words[FIRST_WORD + index], tl.int32),)
    found = shuffle_bytes(words[0], words[1], selectors & 0x7777)
    if L.bits == 4:
        beyond_eight = shuffle_bytes(words[2], words[3], selectors & 0x7777)
        found = shuffle_bytes(found, beyond_eight, selectors >> 1 & 0x4444 | 0x3210)
    return found


@triton.jit
def _float_pairs(
    codes: tl.tensor, L: tl.constexpr, TYPE: tl.constexpr, SECOND: tl.constexpr, RAISED: tl.constexpr
) -> tl.tensor:
    """Gives the codes of one n as words of two 16-bit floats, which `_code_worth` says how to read."""
    pairs = codes >> 8 * SECOND & 0x00FF00FF
    if L.exponent_bits:
        MANTISSA_SHIFT: tl.constexpr = TYPE.fp_mantissa_width - (L.bits - 1 - L.exponent_bits)
        MAGNITUDE: tl.constexpr = ((1 << L.bits - 1) - 1 << MANTISSA_SHIFT) * 0x10001
        return pairs << 16 - L.bits & -0x7FFF8000 | pairs << MANTISSA_SHIFT & MAGNITUDE
    elif L.has_table:
        nibbles = codes | codes >> 4
        selectors = shuffle_bytes(nibbles, nibbles, tl.full(codes.shape, 0x20, tl.int32))
        both_bytes = tl.full(codes.shape, 0x7351 if SECOND else 0x6240, tl.int32)
        return shuffle_bytes(_look_up_bytes(selectors, L, 0), _look_up_bytes(selectors, L, 4), both_bytes)
    else:
        return pairs << RAISED


@triton.constexpr_function
def _code_worth(L: tl.constexpr, TYPE: tl.constexpr, RAISED: tl.constexpr) -> float:
    """Gives the factor from a float of `_float_pairs` to its code's value."""
    if L.exponent_bits:
        return float(L.table_factor * 2.0 ** (TYPE.exponent_bias + 1 - (1 << L.exponent_bits - 1)))
    if L.has_table:
        return float(L.table_factor)
    return float(2.0 ** (TYPE.exponent_bias + TYPE.fp_mantissa_width - 1 - RAISED))


@triton.jit
def _paired_weights(
    codes: tl.tensor,
    planes: tl.tuple,
    TILES: tl.constexpr,
    L: tl.constexpr,
    TYPE: tl.constexpr,
    SECOND: tl.constexpr,
    ODD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Computes the weights of one n, with one mask and one packed multiply-add for each pair of integer codes."""
    # A byte's high code is put back where it was, which cancels a shift. It then takes a sixteenth of the scale.
    RAISED: tl.constexpr = 4 * ODD if L.bits == 4 and not L.has_table else 0
    pairs = _float_pairs(codes, L, TYPE, SECOND, RAISED)
    DOWN: tl.constexpr = 1 / shortfall(L, TYPE, FEATURES)
    # Float16 has too little range for so large a scale, so there a first product makes up for a part, exactly.
    GROWS: tl.constexpr = tl.float16 == TYPE and (L.exponent_bits > 0 or not L.has_table)
    GROWTH: tl.constexpr = 2.0 ** (16 - (1 << L.exponent_bits)) if GROWS else 1.0
    if GROWS:
        pairs = fma_pairs(pairs, tl.full(pairs.shape, GROWTH, TYPE), tl.zeros(pairs.shape, TYPE), TYPE)

    UP: tl.constexpr = _code_worth(L, TYPE, RAISED) / GROWTH * DOWN
    scale = _scale(planes, TILES, L, SECOND, UP)
    if L.tile.zero.span:
        offset = _scale(planes, TILES, L, SECOND, -DOWN)
        offset *= _level(planes, TILES, L, "zero", SECOND)
    elif L.zero:
        offset = _scale(planes, TILES, L, SECOND, -L.zero * DOWN)
    elif L.tile.minimum0.span:
        offset = _minimum(planes, TILES, L, SECOND, -DOWN)
    else:
        offset = tl.zeros(scale.shape, tl.float32)
    if L.tile.minimum0.span and (L.zero or L.tile.zero.span):
        offset += _minimum(planes, TILES, L, SECOND, -DOWN)
    return split_pairs(fma_pairs(pairs, scale, offset, TYPE), TYPE)


@triton.jit
def decode(
    fetched: tl.tuple,
    table: tl.tensor,
    HALVES: tl.constexpr,
    TILES: tl.constexpr,
    L: tl.constexpr,
    TYPE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Gives the weights of what `fetch` has loaded, as `[j, tile, r, c, i, h, e, n]`."""
    fields, planes = fetched
    by_n: tl.tuple = ()
    for odd in tl.static_range(2):
        codes = _code_bytes(fields, HALVES, TILES, L, odd)
        for second in tl.static_range(2):
            if L.fits_pairs and FEATURES.assembly and TYPE.primitive_bitwidth == 16:
                by_n += (_paired_weights(codes, planes, TILES, L, TYPE, second, odd, FEATURES),)
            else:
                by_n += (_plain_weights(codes, planes, table, TILES, L, TYPE, second),)
    weights = tl.join(tl.join(by_n[0], by_n[1]), tl.join(by_n[2], by_n[3]))
    return weights.reshape(HALVES, TILES, 8, 4, 4, 2, 2, 4)


@triton.jit
def load_block(
    weights: tl.tensor,
    table: tl.tensor,
    first_row: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    TYPE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Gives `[ROWS, COLUMNS]` of a matrix, in its own order. A block has 128 or 256 columns, and whole tiles' rows."""
    if L.bits == 0:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        pointers = weights + first_row.to(tl.int64) * L.columns + tl.arange(0, ROWS)[:, None] * L.columns + columns
        if L.columns % COLUMNS:
            return operand(tl.load(pointers, columns < L.columns, 0), TYPE)
        else:
            return operand(tl.load(pointers), TYPE)
    else:
        GAP: tl.constexpr = (L.columns + 255) // 256 * L.tile.words
        HALVES: tl.constexpr = COLUMNS // 128
        first_tile = weights + (first_row // 16).to(tl.int64) * GAP + block * HALVES // 2 * L.tile.words
        fetched = fetch(first_tile, block * HALVES % 2, None, HALVES, ROWS // 16, GAP, False, L)
        decoded = decode(fetched, table, HALVES, ROWS // 16, L, TYPE, FEATURES)
        return decoded.permute(1, 5, 2, 0, 3, 7, 4, 6).reshape(ROWS, COLUMNS)
