// The integer family: codes times activations quantized to int8.
//
// Whatever the shape, a row's sum is built the same way: span by span, from an exact integer. That is why a token's
// result does not depend on its batch.
#pragma once

#include "math/unpack.h"

namespace qm {
namespace {

void quantize(const float* x, int columns, QuantizedChunk* out, size_t chunk_stride) {
  constexpr int kVectors = kBlock / kLanes;
  for (int block = 0; block * kBlock < columns; block++) {
    const float* from = x + block * kBlock;
    float padded[kBlock];
    if (const int left = columns - block * kBlock; left < kBlock) {
      for (int i = 0; i < kBlock; i++) padded[i] = i < left ? from[i] : 0;
      from = padded;
    }
    I top = {};  // compared as integers, a NaN is the largest, so it reaches the scale and is not lost
    QM_UNROLL for (int v = 0; v < kVectors; v++) top = larger(top, (I)load(from + v * kLanes) & 0x7fffffff);
    const int32_t top_bits = fold(top, larger);
    const float largest = read<float>(&top_bits), scale = largest / 127, inverse = largest > 1e-30f ? 127 / largest : 0;

    QuantizedChunk& chunk = out[block / kChunkBlocks * chunk_stride];
    const int b = block % kChunkBlocks;
    U halves[2] = {};
    QM_UNROLL for (int v = 0; v < kVectors; v++) {
      const U rounded = (U)(load(from + v * kLanes) * inverse + kRounder) - (U)splat(kRounder);
      narrow(chunk.values + b * kBlock + v * kLanes, (I)rounded);
      halves[v * kLanes / 16] += rounded;
    }
    const float low = float(int32_t(fold(halves[0], plus))), high = float(int32_t(fold(halves[1], plus)));
    chunk.scale[b] = scale;
    chunk.sum32[b] = scale * (low + high);
    chunk.sum16[2 * b] = scale * low;
    chunk.sum16[2 * b + 1] = scale * high;
  }
}

// Codes read in place. `TableBits` is the width of a table's entries, or 0 without a table.
template <int Bits, int TableBits>
struct PackedCodes {
  using Product = Dot<TableBits ? TableBits : Bits>;
  static constexpr int kBlockBytes = Bits * kLine;

  const uint8_t* start;
  size_t tile_bytes;
  const uint8_t* table;
  size_t ahead;  // from here to the same place in the next chunk

  QM_INLINE U quad(int v, int block, int q) const {
    const U codes = unpack<Bits>(start + vector_offset(v, tile_bytes, 4) + block * kBlockBytes, q);
    return Product::prepare(TableBits ? look_up(table, codes) : codes);
  }
  QM_INLINE void read_ahead(int v, int block) const {
    if (v % kTileVectors == 0)
      prefetch(start + vector_offset(v, tile_bytes, 4) + block * kBlockBytes + ahead, kBlockBytes);
  }
  QM_INLINE PackedCodes from(int v) const {
    return {start + vector_offset(v, tile_bytes, 4), tile_bytes, table, ahead};
  }
};

// Codes unpacked into the cache once, for many tokens: [block, quad, vector].
template <class P>
struct UnpackedCodes {
  using Product = P;
  const U* start;

  QM_INLINE U quad(int v, int block, int q) const { return start[(block * kQuads + q) * P::kShape.vectors + v]; }
  QM_INLINE void read_ahead(int, int) const {}
};

// Adds one chunk's share to the sums of `All` vectors of rows, from `row` on, for M tokens.
template <int Span, int All, int M, class Codes>
__attribute__((noinline)) void accumulate_codes(const Codes codes, const Scales& scales, int row, int blocks,
                                                const QuantizedChunk* x, float* __restrict sums) {
  using P = typename Codes::Product;
  constexpr int kSpanQuads = Span / 4, kChain = least(P::kChain, kSpanQuads);
  constexpr int R = least(All, 4);  // at a time: more would not stay in registers
  for (int block = 0; block < blocks; block++) {
    if constexpr (All < kPanelVectors || kPrefetchWholePanels)
      QM_UNROLL for (int r = 0; r < All; r++) codes.read_ahead(r, block);
    QM_UNROLL for (int piece = 0; piece < All / R * (kBlock / Span); piece++) {
      const int first = piece / (kBlock / Span) * R, part = piece % (kBlock / Span);
      I chain[R][M], total[R][M];
      QM_UNROLL for (int i = 0; i < kSpanQuads; i++) {
        const int q = part * kSpanQuads + i;
        U w[R];
        QM_UNROLL for (int r = 0; r < R; r++) w[r] = codes.quad(first + r, block, q);
        QM_UNROLL for (int m = 0; m < M; m++) {
          const I four = I{} + read<int32_t>(x[m].values + block * kBlock + 4 * q);
          QM_UNROLL for (int r = 0; r < R; r++) {
            chain[r][m] = i % kChain ? P::next(chain[r][m], w[r], four) : P::first(w[r], four);
            if ((i + 1) % kChain == 0)
              total[r][m] = pinned(i < kChain ? P::finish(chain[r][m]) : total[r][m] + P::finish(chain[r][m]));
          }
        }
      }
      const int span = block * (kBlock / Span) + part, stretch = scales.at(span * Span);
      QM_UNROLL for (int m = 0; m < M; m++) {
        const F step = splat(x[m].scale[block]), sum = splat(Span == 32 ? x[m].sum32[span] : x[m].sum16[span]);
        QM_UNROLL for (int r = 0; r < R; r++) {
          const int at = row + (first + r) * kLanes;
          float* out = sums + m * kPanel + at;
          const F less_offset = fma(-load(scales.offset[stretch] + at), sum, load(out));
          store(out, fma(to_float(total[r][m]), load(scales.scale[stretch] + at) * step, less_offset));
        }
      }
    }
  }
}

template <int Span, class Codes>
void accumulate_many(const Codes codes, const Scales& scales, int blocks, const QuantizedChunk* x, int tokens,
                     float* sums) {
  using P = typename Codes::Product;
  constexpr int R = P::kShape.vectors, M = P::kShape.tokens;
  U unpacked[kPanelVectors / R][kChunkBlocks * kQuads * R];
  for (int g = 0; g < kPanelVectors / R; g++)
    for (int block = 0; block < blocks; block++) {
      const Codes group = codes.from(g * R);
      QM_UNROLL for (int r = 0; r < R; r++) QM_UNROLL for (int q = 0; q < kQuads; q++)
          unpacked[g][(block * kQuads + q) * R + r] = group.quad(r, block, q);
    }

  // The next chunk is fetched a little at a time, behind the arithmetic.
  const int blocks_per_turn = ceil_div(kChunkBlocks, ceil_div(tokens, M));
  for (int token = 0, fetched = 0; token < tokens; token += M, fetched += blocks_per_turn)
    for (int g = 0; g < kPanelVectors / R; g++) {
      for (int block = fetched; block < least(fetched + blocks_per_turn, kChunkBlocks); block++)
        QM_UNROLL for (int r = 0; r < R; r++) codes.read_ahead(g * R + r, block);
      with_constant<M>(tokens - token, [&](auto m) QM_LAMBDA {
        accumulate_codes<Span, R, m>(UnpackedCodes<P>{unpacked[g]}, scales, g * R * kLanes, blocks, x + token,
                                     sums + token * kPanel);
      });
    }
}

template <int Bits, int TableBits, int Span>
void multiply_codes(const Matrix& matrix, int panel, const Input& input, float* sums) {
  using Codes = PackedCodes<Bits, TableBits>;
  const int total = blocks_of(matrix);
  Scales scales;
  for (int block = 0; block < total; block += kChunkBlocks) {
    const int blocks = least(kChunkBlocks, total - block);
    const size_t at = size_t(block) * Codes::kBlockBytes;
    const size_t next = block + blocks < total ? at + blocks * Codes::kBlockBytes : kPanel / kTile * matrix.tile_bytes;
    const Codes codes{codes_of(matrix, panel) + at, matrix.tile_bytes, matrix.byte_table, next - at};
    const QuantizedChunk* x = input.quantized + size_t(block / kChunkBlocks) * input.tokens;
    expand_scales(matrix, panel, block, blocks, (1 << TableBits >> 1) - Codes::Product::kCentre, scales);
    if (input.tokens > kPackedTokens) {
      accumulate_many<Span>(codes, scales, blocks, x, input.tokens, sums);
      continue;
    }
    with_constant<kPackedTokens>(input.tokens, [&](auto m) QM_LAMBDA {
      constexpr int R = packed_vectors(m);
      for (int v = 0; v < kPanelVectors; v += R)
        accumulate_codes<Span, R, m>(codes.from(v), scales, v * kLanes, blocks, x, sums);
    });
  }
}

void multiply_integers(const Matrix& matrix, int panel, const Input& input, float* sums) {
  const auto run = [&]<int Bits, int TableBits>() {
    const auto kernel =
        matrix.stretch >= 32 ? multiply_codes<Bits, TableBits, 32> : multiply_codes<Bits, TableBits, 16>;
    kernel(matrix, panel, input, sums);
  };
  const auto run_table = [&]<int Bits>() {
    matrix.table_bits == 5 ? run.template operator()<Bits, 5>() : run.template operator()<Bits, 8>();
  };
  if (matrix.table_bits) return matrix.bits == 3 ? run_table.operator()<3>() : run_table.operator()<4>();
  with_constant<8>(matrix.bits, [&](auto bits) { run.template operator()<bits, 0>(); });
}

}  // namespace
}  // namespace qm
