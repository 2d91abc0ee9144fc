// The integer family: codes times activations quantized to int8.
//
// Whatever the shape, a row's sum is built the same way: span by span, from an exact integer. That is why a token's
// result does not depend on its batch.
//
// A vector lane holds four inputs of one row, so there is no horizontal sum. Up to eight tokens, codes are unpacked in
// registers, in one pass or two. For more, 64 rows by 256 columns are unpacked into the cache once. A symmetric
// format's zero point is the sum's starting value. Prefetches are spread evenly over all the passes, so that memory and
// arithmetic overlap; in a burst they are slower than none.
//
// K-quant scales are applied as floats. Applying them as integers would save about a tenth of the instructions, but
// needs one scale for 256 activations, with which llama.cpp's KL divergence is half as high again.
#pragma once

#include "math/unpack.h"
#ifdef QM_AMX
#include "math/tile_product.h"
#endif

namespace qm {
namespace {

void quantize(const float* x, int columns, QuantizedChunk* out, size_t chunk_stride) {
  constexpr int kVectors = kBlock / kLanes;
  U first_pairs;
  for (int i = 0; i < kLanes; i++)
    first_pairs[i] = i % 4 < 2 ? ~0u : 0;
  for (int block = 0; block * kBlock < columns; block++) {
    const float* from = x + block * kBlock;
    float padded[kBlock];
    if (const int left = columns - block * kBlock; left < kBlock) {
      for (int i = 0; i < kBlock; i++)
        padded[i] = i < left ? from[i] : 0;
      from = padded;
    }
    // Compared as integers, a NaN is the largest, so it reaches the scale and is not lost.
    I top = {};
    QM_UNROLL for (int v = 0; v < kVectors; v++) top = larger(top, (I)load(from + v * kLanes) & 0x7fffffff);
    const int32_t top_bits = fold(top, larger);
    const float largest = read<float>(&top_bits);
    const float scale = largest / 127;
    const float inverse = largest > 1e-30f ? 127 / largest : 0;

    QuantizedChunk& chunk = out[block / kChunkBlocks * chunk_stride];
    const int b = block % kChunkBlocks;
    U halves[2] = {};
    QM_UNROLL for (int v = 0; v < kVectors; v++) {
      const U rounded = (U)(load(from + v * kLanes) * inverse + kRounder) - (U)splat(kRounder);
      narrow(chunk.values + b * kBlock + v * kLanes, (I)rounded);
      halves[v * kLanes / 16] += rounded;
    }
    int all[2], first[2];
    for (int h = 0; h < 2; h++) {
      all[h] = int32_t(fold(halves[h], plus));
      first[h] = int32_t(fold(halves[h] & first_pairs, plus));
      chunk.sum16[2 * b + h] = scale * float(all[h]);
      chunk.start16[2 * b + h] = centring_term(first[h], all[h] - first[h]);
    }
    chunk.scale[b] = scale;
    chunk.sum32[b] = scale * float(all[0] + all[1]);
    chunk.start32[b] = centring_term(first[0] + first[1], all[0] + all[1] - first[0] - first[1]);
  }
}

// What a kernel is compiled for. `TableBits` is the width of a table's entries, or 0 without a table. No group begins
// within `Span` columns. `Centred` weights are symmetric about the middle code, and so need no offsets.
template <int Bits, int TableBits, int Span, bool Centred>
struct PackedCodes {
  static constexpr int kBits = TableBits ? TableBits : Bits;
  using Product = Dot<kBits, Centred, false>;
  static constexpr int kSpan = Span;
  static constexpr int kBlockBytes = Bits * kLine;
  static constexpr bool kCentred = Centred;

  const uint8_t* start;
  size_t tile_bytes;
  const uint8_t* table;
  int blocks;    // The blocks in this chunk.
  size_t ahead;  // The distance to the same place in the next chunk.

  QM_INLINE U stored(int v, int block, int q) const {
    return unpack<Bits>(start + vector_offset(v, tile_bytes, 4) + block * kBlockBytes, q);
  }
  QM_INLINE U bytes(int v, int block, int q) const {
    return TableBits ? look_up(table, stored(v, block, q)) : stored(v, block, q);
  }
  QM_INLINE auto quad(int v, int block, int q) const {
    if constexpr (TableBits && requires { &Product::translate; })
      return Product::translate(table, stored(v, block, q));
    else
      return Product::prepare(bytes(v, block, q));
  }
  QM_INLINE PackedCodes from(int v) const {
    return {start + vector_offset(v, tile_bytes, 4), tile_bytes, table, blocks, ahead};
  }
};

// What a pass over a chunk prefetches: `Lines` of each tile in each block. They go one at a time among the arithmetic,
// since a burst of them stalls.
template <int Lines>
struct Fetch {
  const uint8_t* at;
  size_t tile_bytes, step;  // The distances between tiles, and between two blocks' lines.
  int last_block;           // After this block, the stream goes on `jump` bytes further.
  ptrdiff_t jump;

  // A chunk's only pass runs a little ahead of itself. Each of several passes takes its share of the next chunk.
  template <class Codes>
  QM_INLINE Fetch(const Codes& codes, int tokens, int pass, int passes) : tile_bytes(codes.tile_bytes) {
    constexpr int kBytes = Codes::kBlockBytes;
    const int lead = passes == 1 ? least(codes.blocks, ceil_div(fetch_lead(tokens), kBytes)) : codes.blocks;
    step = ceil_div(kBytes, passes);
    last_block = codes.blocks - lead - 1;
    jump = codes.ahead - codes.blocks * kBytes;
    at = codes.start + lead * kBytes + (last_block < 0 ? jump : 0) + step * codes.blocks * pass;
  }
  QM_INLINE void operator()(int v, int q) const {
    if (v % kTileVectors == 0 && (q + 1) * Lines / kQuads > q * Lines / kQuads)
      prefetch(at + vector_offset(v, tile_bytes, 4) + q * Lines / kQuads * kLine, 1);
  }
  QM_INLINE void leave(int block) {
    at += step + (block == last_block ? jump : 0);
    // Without this barrier, GCC keeps a pointer for each line and runs out of registers.
    asm("" : "+r"(at));
  }
};

// A chunk of some vectors of rows, unpacked into the cache once for many tokens.
template <class P, int Span, bool Centred>
struct UnpackedCodes {
  using Product = P;
  static constexpr int kSpan = Span;
  static constexpr int kVectors = P::kShape.vectors;
  static constexpr bool kCentred = Centred;

  struct Storage {
    typename P::Codes quads[kChunkBlocks * kQuads][kVectors];
    I biases[kChunk / Span][kVectors];
  };
  const Storage* storage;

  QM_INLINE auto quad(int v, int block, int q) const { return storage->quads[block * kQuads + q][v]; }
};

// Adds one chunk's share to the sums of `All` vectors of rows, from `row` on, for M tokens.
template <int All, int M, class Codes, class Ahead, class Levels>
__attribute__((noinline)) void accumulate_codes(const Codes codes, Ahead fetch, const Levels& scales, int row,
                                                int blocks, const QuantizedChunk* x, float* __restrict sums) {
  using P = typename Codes::Product;
  constexpr int Span = Codes::kSpan;
  constexpr int kSpanQuads = Span / 4;
  constexpr int kChain = least(P::kChain, kSpanQuads);
  constexpr int R = least(All, 4);  // More vectors at a time would not stay in registers.
  F held[All][M];
  QM_UNROLL for (int r = 0; r < All; r++) QM_UNROLL for (int m = 0; m < M; m++) held[r][m] =
      load(sums + m * kPanel + row + r * kLanes);
  for (int block = 0; block < blocks; fetch.leave(block++)) {
    QM_UNROLL for (int piece = 0; piece < All / R * (kBlock / Span); piece++) {
      const int first = piece / (kBlock / Span) * R;
      const int part = piece % (kBlock / Span);
      I chain[R][M], total[R][M];
      QM_UNROLL for (int i = 0; i < kSpanQuads; i++) {
        const int q = part * kSpanQuads + i;
        typename P::Codes w[R];
        QM_UNROLL for (int r = 0; r < R; r++) {
          fetch(first + r, q);
          w[r] = codes.quad(first + r, block, q);
        }
        QM_UNROLL for (int m = 0; m < M; m++) {
          const I four = I{} + read<int32_t>(x[m].values + block * kBlock + 4 * q);
          const I start = P::start(kChain == 8 ? x[m].start32[block] : x[m].start16[2 * block + q / 4]);
          QM_UNROLL for (int r = 0; r < R; r++) {
            chain[r][m] = i % kChain ? P::next(chain[r][m], w[r], four) : P::first(start, w[r], four);
            if ((i + 1) % kChain == 0)
              total[r][m] = pinned(i < kChain ? P::finish(chain[r][m]) : total[r][m] + P::finish(chain[r][m]));
          }
        }
      }
      const int span = block * (kBlock / Span) + part;
      const int stretch = scales.at(span * Span);
      if (first == 0)
        scales.read_ahead(stretch);
      QM_UNROLL for (int m = 0; m < M; m++) {
        const F step = splat(x[m].scale[block]);
        const F sum = splat(Span == 32 ? x[m].sum32[span] : x[m].sum16[span]);
        QM_UNROLL for (int r = 0; r < R; r++) {
          const int at = row + (first + r) * kLanes;
          F& out = held[first + r][m];
          if constexpr (P::kBiased)
            total[r][m] -= codes.storage->biases[span][r];
          const F before = Codes::kCentred ? out : fma(-scales.offset_of(stretch, at), sum, out);
          out = fma(to_float(total[r][m]), scales.scale_of(stretch, at) * step, before);
        }
      }
    }
  }
  QM_UNROLL for (int r = 0; r < All; r++) QM_UNROLL for (int m = 0; m < M; m++)
      store(sums + m * kPanel + row + r * kLanes, held[r][m]);
}

// Deals the tokens evenly into passes of at most `Most`. Calls use(first token, their number as a constant, pass,
// passes).
template <int Most, class Use>
QM_INLINE void for_each_pass(int tokens, Use use) {
  const int passes = ceil_div(tokens, Most);
  for (int pass = 0; pass < passes; pass++) {
    const int first = tokens * pass / passes;
    with_constant<Most>(tokens * (pass + 1) / passes - first, [&](auto m) QM_LAMBDA { use(first, m, pass, passes); });
  }
}

template <class Codes>
void accumulate_many(const Codes codes, const Scales& scales, int blocks, const QuantizedChunk* x, int tokens,
                     float* sums) {
  using P = Dot<reused_bits(Codes::kBits), Codes::kCentred, true>;
  constexpr uint32_t kRecentre = 0x01010101u * (P::kCentre - Codes::Product::kCentre);
  using Unpacked = UnpackedCodes<P, Codes::kSpan, Codes::kCentred>;
  constexpr int R = P::kShape.vectors;
  constexpr int M = P::kShape.tokens;
  constexpr int kSpanQuads = Codes::kSpan / 4;
  // The rows whose unpacked codes leave room in the first-level cache.
  constexpr int G = least<int>(kPanelVectors / R, 16384 / sizeof(Unpacked::Storage::quads));
  static_assert(kPanelVectors % (G * R) == 0);
  typename Unpacked::Storage unpacked[G];
  for (int v = 0; v < kPanelVectors; v += G * R) {
    for (int g = 0; g < G; g++)
      for (int block = 0; block < blocks; block++) {
        const Codes group = codes.from(v + g * R);
        for (int r = 0; r < R; r++) {
          I bias = {};
          QM_UNROLL for (int q = 0; q < kQuads; q++) {
            const U bytes = group.bytes(r, block, q) + kRecentre;
            unpacked[g].quads[block * kQuads + q][r] = P::prepare(bytes);
            if constexpr (P::kBiased) {
              bias = P::next(q % kSpanQuads ? bias : I{}, P::prepare(bytes), I{});
              if ((q + 1) % kSpanQuads == 0)
                unpacked[g].biases[(block * kQuads + q) / kSpanQuads][r] = bias;
            }
          }
        }
      }

    for_each_pass<M>(tokens, [&](int token, auto m, int pass, int passes) QM_LAMBDA {
      for (int g = 0; g < G; g++)
        accumulate_codes<R, m>(Unpacked{&unpacked[g]}, Fetch<4>(codes.from(v + g * R), m, pass, passes), scales,
                               (v + g * R) * kLanes, blocks, x + token, sums + token * kPanel);
    });
  }
}

template <int Bits, int TableBits, int Span, bool Centred>
void multiply_codes(const Matrix& matrix, int panel, const Input& input, [[maybe_unused]] bool tiles, float* sums) {
  using Codes = PackedCodes<Bits, TableBits, Span, Centred>;
  const int total = blocks_of(matrix);
  constexpr bool kKQuant = Span == 16 ? !TableBits && (Centred ? Bits == 3 || Bits == 6 : Bits == 2)
                           : Centred  ? Bits == 4 && TableBits == 8
                                      : Bits == 4 || Bits == 5;
  const bool direct = kKQuant && input.tokens == 1 && ByteScales<Span, !Centred>::suits(matrix);
  Scales scales;
  for (int block = 0; block < total; block += kChunkBlocks) {
    const int blocks = least(kChunkBlocks, total - block);
    const size_t at = size_t(block) * Codes::kBlockBytes;
    const size_t next = block + blocks < total ? at + blocks * Codes::kBlockBytes : kPanel / kTile * matrix.tile_bytes;
    const Codes codes{codes_of(matrix, panel) + at, matrix.tile_bytes, matrix.byte_table, blocks, next - at};
    const QuantizedChunk* x = input.quantized + size_t(block / kChunkBlocks) * input.chunk_stride;
    if constexpr (kKQuant)
      if (direct) {
        const ByteScales<Span, !Centred> byte_scales(matrix, panel, block);
        for (int v = 0; v < kPanelVectors; v += packed_vectors(1))
          accumulate_codes<packed_vectors(1), 1>(codes.from(v), Fetch<Bits>(codes.from(v), 1, 0, 1), byte_scales,
                                                 v * kLanes, blocks, x, sums);
        continue;
      }
    expand_scales<!Centred>(matrix, panel, block, blocks, -Codes::Product::kCentre, scales);
#ifdef QM_AMX
    if constexpr (Span == kBlock)
      if (tiles) {
        accumulate_with_tiles(codes, scales, blocks, x, input.tokens, sums);
        continue;
      }
#endif
    if (input.tokens > 2 * kPackedTokens) {
      accumulate_many(codes, scales, blocks, x, input.tokens, sums);
      continue;
    }
    for_each_pass<kPackedTokens>(input.tokens, [&](int token, auto m, int pass, int passes) QM_LAMBDA {
      constexpr int R = packed_vectors(m);
      for (int v = 0; v < kPanelVectors; v += R)
        accumulate_codes<R, m>(codes.from(v), Fetch<Bits>(codes.from(v), m, pass, passes), scales, v * kLanes, blocks,
                               x + token, sums + token * kPanel);
    });
  }
}

// With `tiles`, the caller has shaped those of AMX.
void multiply_integers(const Matrix& matrix, int panel, const Input& input, bool tiles, float* sums) {
  const auto run = [&]<int Bits, int TableBits, bool Centred>() {
    const auto kernel = matrix.stretch >= 32 ? multiply_codes<Bits, TableBits, 32, Centred>
                                             : multiply_codes<Bits, TableBits, 16, Centred>;
    kernel(matrix, panel, input, tiles, sums);
  };
  with_constant<8>(matrix.bits, [&](auto bits) {
    if constexpr (bits == 3 || bits == 4) {
      if (matrix.table_bits == 5)
        return run.template operator()<bits, 5, true>();
      if (matrix.table_bits == 8)
        return run.template operator()<bits, 8, true>();
    }
    if constexpr (bits != 1 && bits != 7)  // No symmetric format has 1 or 7 bits.
      if (matrix.has_one_zero(1 << (bits - 1)))
        return run.template operator()<bits, 0, true>();
    run.template operator()<bits, 0, false>();
  });
}

}  // namespace
}  // namespace qm
