// Small float types, such as FP8 and FP6. A shift makes a float16 of each code, which the processor can widen.
#pragma once

#include "math/unpack.h"

namespace qm {
namespace {

// What those float16s must be multiplied by, since they keep their own exponents.
QM_INLINE float half_factor(const Matrix& matrix) { return matrix.minifloat.least_normal * 0x1p14f; }

// One block of one tile, as out[column * 16]. It prefetches the block that lies `ahead`.
template <int Bits, int ExponentBits>
void widen_block(const uint8_t* block, ptrdiff_t ahead, Half* out) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(U))));
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(U))));
  constexpr int kGap = 5 - ExponentBits;
  constexpr auto kMask = int16_t(0x8000 | ((1 << (Bits - 1)) - 1) << (16 - Bits - kGap));
  QM_UNROLL for (int q = 0; q < kQuads; q++) {
    if (q < Bits)
      prefetch(block + ahead + q * kLine, 1);
    QM_UNROLL for (int v = 0; v < kTileVectors; v++) {
      const U words = unpack<Bits>(block + v * sizeof(U), q);
      Half* to = out + q * 4 * kTile + v * 2 * kLanes;
      write(to, (Shorts)((Unsigned)words << (16 - Bits)) >> kGap & kMask);
      write(to + 2 * kTile, (Shorts)(words << (8 - Bits)) >> kGap & kMask);
    }
  }
}

QM_INLINE auto widener_of(const Matrix& matrix) {
  return matrix.bits == 8                      ? widen_block<8, 4>
         : matrix.minifloat.exponent_bits == 3 ? widen_block<6, 3>
                                               : widen_block<6, 2>;
}

// For a few tokens, the weights go from float16 straight into the sums, rounded as dequantized ones are.
template <int M>
void accumulate_minifloats(const Matrix& matrix, int panel, const float* x, float* sums) {
  constexpr int R = float_vectors(M);
  const auto widen = widener_of(matrix);
  const int blocks = blocks_of(matrix);
  const int block_bytes = matrix.bits * kLine;
  const int lead = ceil_div(fetch_lead(M), block_bytes);
  Scales scales;
  alignas(kLine) Half halves[kPanel * kBlock];
  for (int block = 0; block < blocks; block++) {
    if (block % kChunkBlocks == 0)
      expand_scales<false>(matrix, panel, block, least(kChunkBlocks, blocks - block), 0, scales);
    const size_t to_next_panel = block + lead < blocks ? 0 : (kPanel / kTile - 1) * matrix.tile_bytes;
    for (int tile = 0; tile < kPanel / kTile; tile++)
      widen(codes_of(matrix, panel) + tile * matrix.tile_bytes + block * block_bytes,
            lead * block_bytes + to_next_panel, halves + tile * kTile * kBlock);
    const float* own_scales = scales.scale[scales.at(block % kChunkBlocks * kBlock)];
    for (int v = 0; v < kPanelVectors; v += R) {
      F held[R][M], scale[R];
      QM_UNROLL for (int r = 0; r < R; r++) {
        scale[r] = load(own_scales + (v + r) * kLanes) * half_factor(matrix);
        QM_UNROLL for (int m = 0; m < M; m++) held[r][m] = load(sums + m * kPanel + (v + r) * kLanes);
      }
      const Half* from = halves + vector_offset(v, kTile * kBlock, 1);
      _Pragma("GCC unroll 4") for (int i = 0; i < kBlock; i++) QM_UNROLL for (int r = 0; r < R; r++) {
        const F weight = load(from + vector_offset(r, kTile * kBlock, 1) + i * kTile) * scale[r];
        QM_UNROLL for (int m = 0; m < M; m++) held[r][m] =
            fma(weight, splat(x[size_t(m) * matrix.columns + block * kBlock + i]), held[r][m]);
      }
      QM_UNROLL for (int r = 0; r < R; r++) QM_UNROLL for (int m = 0; m < M; m++)
          store(sums + m * kPanel + (v + r) * kLanes, held[r][m]);
    }
  }
}

QM_INLINE bool has_plain_minifloats(const Matrix& matrix) {
  return matrix.minifloat.exponent_bits && matrix.has_one_zero(0) && matrix.stretch >= kBlock &&
         matrix.columns % kBlock == 0;
}

}  // namespace
}  // namespace qm
