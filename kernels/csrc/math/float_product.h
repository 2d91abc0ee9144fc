// The float family: any weight times float32 activations. A row is summed column by column, whatever the shape.
#pragma once

#include "math/minifloat.h"

namespace qm {
namespace {

QM_INLINE F multiply_add(F column, const float* x, F sum) { return fma(column, splat(*x), sum); }
QM_INLINE I multiply_add(I column, const Pair* x, I sum) { return add_pair(sum, column, I{} + read<int32_t>(x)); }

// sums[r][m] += the first `count` columns of tile vector w[r] times x[m]. Attention is built from this too, and gives
// it pairs of int16 as well as floats. With `Ahead`, it prefetches the same columns of the tiles `next`.
template <bool Ahead = false, class V, int R, int M, class T, class X>
QM_INLINE void accumulate_columns(V (&sums)[R][M], const T* const (&w)[R], const X* const (&x)[M], int count,
                                  const T* const* next = nullptr) {
  for (int i = 0; i < count; i++) {
    if constexpr (Ahead)
      QM_UNROLL for (int r = 0; r < R; r += kTileVectors) prefetch(next[r] + i * kTile, 1);
    V column[R];
    QM_UNROLL for (int r = 0; r < R; r++) column[r] = load(w[r] + i * kTile);
    QM_UNROLL for (int m = 0; m < M; m++) {
      QM_UNROLL for (int r = 0; r < R; r++) sums[r][m] = multiply_add(column[r], x[m] + i, sums[r][m]);
    }
  }
}

constexpr int kDenseAhead = 4096;  // bytes of each tile

// Adds `count` columns of a panel, whose tiles are `tile_size` values apart, to the sums of every token.
// With `Ahead`, the panel is in memory and not in the cache, so the first tokens prefetch what follows it.
template <bool Ahead = false, class T>
void accumulate_panel(const T* panel, size_t tile_size, int count, const float* x, size_t x_stride, int tokens,
                      float* sums) {
  for (int token = 0; token < tokens; token += kMaxQueries)
    with_constant<kMaxQueries>(tokens - token, [&](auto constant) {
      constexpr int M = constant;
      constexpr int R = float_vectors(M);
      const float* rows[M];
      QM_UNROLL for (int m = 0; m < M; m++) rows[m] = x + (token + m) * x_stride;
      for (int v = 0; v < kPanelVectors; v += R) {
        float* out = sums + token * kPanel + v * kLanes;
        const T *w[R], *next[R];
        F held[R][M];
        QM_UNROLL for (int r = 0; r < R; r++) {
          w[r] = panel + vector_offset(v + r, tile_size, 1);
          next[r] = w[r] + kDenseAhead / sizeof(T);
          QM_UNROLL for (int m = 0; m < M; m++) held[r][m] = load(out + m * kPanel + r * kLanes);
        }
        if (Ahead && token == 0)
          accumulate_columns<true>(held, w, rows, count, next);
        else
          accumulate_columns(held, w, rows, count);
        QM_UNROLL for (int r = 0; r < R; r++) QM_UNROLL for (int m = 0; m < M; m++)
            store(out + m * kPanel + r * kLanes, held[r][m]);
      }
    });
}

enum class Codes { kIntegers, kFloatTable };

// One block of vector `v` of a panel, as out[column * 16]. `scales` are those of the block's chunk.
template <int Bits, Codes Kind>
void dequantize_block(const Matrix& matrix, int panel, int v, int block, const Scales& scales, float* out) {
  const uint8_t* codes = codes_of(matrix, panel) + vector_offset(v, matrix.tile_bytes, 4) + block * Bits * kLine;
  prefetch(codes + kChunkBlocks * Bits * kLine, Bits * kLine);
  const int centre = 1 << matrix.table_bits >> 1;
  const bool table = matrix.table_bits;
  QM_UNROLL for (int q = 0; q < kQuads; q++) {
    const int span = scales.at(block % kChunkBlocks * kBlock + q / 4 * 16);
    const F scale = load(scales.scale[span] + v * kLanes);
    const F offset = load(scales.offset[span] + v * kLanes);
    U quad = unpack<Bits>(codes, q);
    if (Bits <= 4 && table)
      quad = look_up(matrix.byte_table, quad);
    QM_UNROLL for (int i = 0; i < 4; i++) {
      F value;
      if constexpr (Kind == Codes::kIntegers)
        value = to_float((I)(quad >> 8 * i & 0xff) - centre);
      if constexpr (Kind == Codes::kFloatTable)
        value = look_up_floats(matrix.float_table, quad >> 8 * i);
      store(out + (4 * q + i) * kTile, fma(value, scale, -offset));
    }
  }
}

void dequantize_minifloats(const Matrix& matrix, int panel, int v, int block, const Scales& scales, float* out) {
  alignas(kLine) Half halves[kTile * kBlock];
  const uint8_t* tile = codes_of(matrix, panel) + v / kTileVectors * matrix.tile_bytes;
  widener_of(matrix)(tile + block * matrix.bits * kLine, kChunkBlocks * matrix.bits * kLine, halves);
  for (int first = 0; first < kBlock; first += 16) {
    const int span = scales.at(block % kChunkBlocks * kBlock + first);
    const F scale = load(scales.scale[span] + v * kLanes) * half_factor(matrix);
    const F offset = load(scales.offset[span] + v * kLanes);
    QM_UNROLL for (int i = first; i < first + 16; i++)
        store(out + i * kTile, fma(load(halves + i * kTile + v % kTileVectors * kLanes), scale, -offset));
  }
}

// Dequantizes vectors [first, last) of a panel a step at a time, and calls use(values, column, count) with each.
// The values are a dense panel of kStep columns, small enough to stay in the first-level cache.
constexpr int kStep = 2 * kBlock;

template <class Use>
QM_INLINE void for_each_dequantized(const Matrix& matrix, int panel, int first, int last, Use use) {
  auto* dequantize = dequantize_minifloats;
  if (matrix.float_table)
    dequantize = dequantize_block<4, Codes::kFloatTable>;
  else if (!matrix.minifloat.exponent_bits)
    with_constant<8>(matrix.bits, [&](auto bits) { dequantize = dequantize_block<bits, Codes::kIntegers>; });
  Scales scales;
  alignas(kLine) float values[kPanel * kStep];
  for (int column = 0; column < matrix.columns; column += kStep) {
    const int block = column / kBlock;
    const int count = least(kStep, matrix.columns - column);
    if (column % kChunk == 0)
      expand_scales<true>(matrix, panel, block, least(kChunkBlocks, blocks_of(matrix) - block), 0, scales);
    for (int v = first; v < last; v++)
      for (int b = 0; b * kBlock < count; b++)
        dequantize(matrix, panel, v, block + b, scales,
                   values + vector_offset(v, kStep * kTile, 1) + b * kBlock * kTile);
    use(values, column, count);
  }
}

void multiply_floats(const Matrix& matrix, int panel, const Input& input, float* sums) {
  const size_t columns = matrix.columns;
  if (input.tokens <= kMaxQueries && has_plain_minifloats(matrix))
    return with_constant<kMaxQueries>(input.tokens,
                                      [&](auto m) { accumulate_minifloats<m>(matrix, panel, input.floats, sums); });
  if (matrix.bits)
    return for_each_dequantized(matrix, panel, 0, kPanelVectors, [&](const float* values, int column, int count) {
      accumulate_panel(values, kStep * kTile, count, input.floats + column, columns, input.tokens, sums);
    });
  with_float_type(matrix.type, [&]<class T>(T) {
    const T* values = reinterpret_cast<const T*>(codes_of(matrix, panel));
    const int step = input.tokens > kMaxQueries ? 256 / sizeof(T) : matrix.columns;
    for (int column = 0; column < matrix.columns; column += step)
      accumulate_panel<true>(values + column * kTile, columns * kTile, least(step, matrix.columns - column),
                             input.floats + column, columns, input.tokens, sums);
  });
}

void read_row(const Matrix& matrix, int row, float* out) {
  const int panel = row / kPanel;
  const int v = row % kPanel / kLanes;
  const int lane = row % kLanes;
  if (matrix.bits)
    return for_each_dequantized(matrix, panel, v, v + 1, [&](const float* values, int column, int count) {
      for (int i = 0; i < count; i++)
        out[column + i] = values[vector_offset(v, kStep * kTile, 1) + i * kTile + lane];
    });
  with_float_type(matrix.type, [&]<class T>(T) {
    const T* values = reinterpret_cast<const T*>(codes_of(matrix, panel)) + vector_offset(v, matrix.columns * kTile, 1);
    for (int i = 0; i < matrix.columns; i++)
      out[i] = load(values + i * kTile)[lane];
  });
}

}  // namespace
}  // namespace qm
