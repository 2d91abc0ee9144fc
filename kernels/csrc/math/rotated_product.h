// The product of a coarse, rotated matrix: 8-bit codes times activations that `quantize_rotated` made.
//
// Codes and activations both have one scale for each rotated block, of up to 256 columns. So a block's products are
// summed exactly, as integers, and scaled once. The float sums can then stay in memory, which leaves the registers to a
// tile that is twice as large as that of integer_product.h. Every shape of tile gives the same bits.
#pragma once

#include "math/integer_product.h"

namespace qm {
namespace {

// Reads the codes of some vectors of rows straight from the matrix.
struct StoredBytes {
  using Product = Dot<8, true, false>;

  const uint8_t* start;
  size_t tile_bytes;

  QM_INLINE U bytes(int v, int quad) const { return read<U>(start + vector_offset(v, tile_bytes, 4) + quad * kLine); }
  QM_INLINE auto codes(int v, int quad) const { return Product::prepare(bytes(v, quad)); }
  QM_INLINE I initial_sum(int /*v*/, int /*block*/, int32_t centring) const { return Product::start(centring); }
};

// Without an instruction for four byte products, codes need preparing. For many tokens that is done once.
template <int R>
struct PreparedBytes {
  using Product = Dot<8, true, true>;

  typename Product::Codes quads[kChunk / 4][R];
  I biases[kChunkBlocks][R];

  PreparedBytes(const StoredBytes& stored, int blocks, int rotated_blocks) {
    for (int block = 0; block < blocks; block += rotated_blocks)
      for (int v = 0; v < R; v++) {
        I bias = {};
        for (int quad = block * kQuads; quad < (block + rotated_blocks) * kQuads; quad++) {
          quads[quad][v] = Product::prepare(stored.bytes(v, quad));
          bias = Product::next(bias, quads[quad][v], I{});
        }
        biases[block][v] = bias;
      }
  }
  QM_INLINE auto codes(int v, int quad) const { return quads[quad][v]; }
  QM_INLINE I initial_sum(int v, int block, int32_t /*centring*/) const { return -biases[block][v]; }
};

// The codes that one pass over a chunk prefetches, for some vectors of rows.
struct Lookahead {
  const uint8_t* tile;  // The start of the first of their tiles.
  size_t tile_bytes;
  size_t offset;  // Where in each tile the pass begins to prefetch.
  size_t step;    // How far that moves with each block of 32 columns.

  // Beyond a tile's end, its stream goes on in the next panel.
  QM_INLINE const uint8_t* at(int block) const {
    const size_t place = offset + block * step;
    return tile + place + (place < tile_bytes ? 0 : (kPanel / kTile - 1) * tile_bytes);
  }
};

// One chunk of one panel.
struct RotatedChunk {
  int blocks;                                         // It has this many blocks of 32 columns.
  int rotated_blocks;                                 // This many of those are rotated together.
  alignas(kLine) float scales[kChunkBlocks][kPanel];  // Only the first block of each rotated one has an entry.
};

// Adds a chunk's share to the sums of R vectors of rows, from `row` on, for M tokens. In each block of 32 columns it
// prefetches `Lines` of each tile.
template <int R, int M, int Lines, class Source>
__attribute__((noinline)) void accumulate_rotated(const Source& source, const RotatedChunk& chunk,
                                                  const Lookahead lookahead, int row, const QuantizedChunk* x,
                                                  float* sums) {
  using P = typename Source::Product;
  constexpr int kQuadsPerLine = kQuads / Lines;
  for (int first = 0; first < chunk.blocks; first += chunk.rotated_blocks) {
    I totals[R][M];
    QM_UNROLL for (int m = 0; m < M; m++) {
      QM_UNROLL for (int r = 0; r < R; r++) totals[r][m] = source.initial_sum(r, first, x[m].start32[first]);
    }
    int block = first;
    do {
      const uint8_t* ahead = lookahead.at(block);
      QM_UNROLL for (int q = 0; q < kQuads; q++) {
        const int quad = block * kQuads + q;
        typename P::Codes codes[R];
        QM_UNROLL for (int r = 0; r < R; r++) {
          if (r % kTileVectors == 0 && q % kQuadsPerLine == 0)
            prefetch(ahead + vector_offset(r, lookahead.tile_bytes, 4) + q / kQuadsPerLine * kLine, 1);
          codes[r] = source.codes(r, quad);
        }
        QM_UNROLL for (int m = 0; m < M; m++) {
          const I four = I{} + read<int32_t>(x[m].values + 4 * quad);
          QM_UNROLL for (int r = 0; r < R; r++) totals[r][m] = P::next(totals[r][m], codes[r], four);
        }
      }
    } while (++block < first + chunk.rotated_blocks);

    float* corner = sums + row;
    // Without this barrier, GCC works out the address of every sum beforehand, and spills them all.
    asm volatile("" : "+r"(corner));
    F scales[R];
    QM_UNROLL for (int r = 0; r < R; r++) scales[r] = load(chunk.scales[first] + row + r * kLanes);
    QM_UNROLL for (int m = 0; m < M; m++) {
      const F step = splat(x[m].scale[first]);
      QM_UNROLL for (int r = 0; r < R; r++) {
        float* out = corner + m * kPanel + r * kLanes;
        store(out, fma(to_float(P::finish(totals[r][m])), scales[r] * step, load(out)));
      }
    }
  }
}

void read_scales(const Matrix& matrix, int panel, int column, RotatedChunk& chunk) {
  const Level& level = matrix.scale[0];
  with_float_type(level.type, [&]<class T>(T) QM_LAMBDA {
    const T* values = reinterpret_cast<const T*>(level.data + panel * level.panel_bytes);
    values += size_t(column / matrix.rotation.size) * kPanel;
    for (int block = 0; block < chunk.blocks; block += chunk.rotated_blocks, values += kPanel) {
      prefetch(values + 4 * kPanel, kPanel * sizeof(T));
      QM_UNROLL for (int row = 0; row < kPanel; row += kLanes) store(chunk.scales[block] + row, load(values + row));
    }
  });
}

constexpr int kBlockCodeBytes = kBlock * kTile;

// Up to kPackedTokens take one pass, which prefetches a little ahead of itself.
void accumulate_few_rotated(const Matrix& matrix, const uint8_t* panel, size_t offset, const RotatedChunk& chunk,
                            const QuantizedChunk* x, int tokens, float* sums) {
  with_constant<kPackedTokens>(tokens, [&](auto m) QM_LAMBDA {
    constexpr int R = packed_vectors(m);
    for (int v = 0; v < kPanelVectors; v += R) {
      const uint8_t* tile = panel + vector_offset(v, matrix.tile_bytes, 4);
      const Lookahead lookahead{tile, matrix.tile_bytes, offset + fetch_lead(m), kBlockCodeBytes};
      accumulate_rotated<R, m, kQuads>(StoredBytes{tile + offset, matrix.tile_bytes}, chunk, lookahead, v * kLanes, x,
                                       sums);
    }
  });
}

// More tokens are dealt evenly into passes, and each pass prefetches its share of the next chunk.
void accumulate_many_rotated(const Matrix& matrix, const uint8_t* panel, size_t offset, const RotatedChunk& chunk,
                             const QuantizedChunk* x, int tokens, float* sums) {
  using Reused = Dot<8, true, true>;
  // With 32 registers of 16 lanes, a tile has all the rows of the panel.
  constexpr int R = kLanes == kTile ? kPanelVectors : Reused::kShape.vectors;
  constexpr int M = kLanes == kTile && !Reused::kBiased ? 6 : Reused::kShape.tokens;
  const int passes = ceil_div(tokens, M);
  const size_t step = ceil_div(kBlockCodeBytes, passes);
  const size_t lead = passes == 1 ? fetch_lead(tokens) : chunk.blocks * kBlockCodeBytes;
  for (int v = 0; v < kPanelVectors; v += R) {
    const uint8_t* tile = panel + vector_offset(v, matrix.tile_bytes, 4);
    const auto run_passes = [&](const auto& source) QM_LAMBDA {
      for_each_pass<M>(tokens, [&](int first, auto m, int pass, int) QM_LAMBDA {
        const Lookahead lookahead{tile, matrix.tile_bytes, offset + lead + pass * chunk.blocks * step, step};
        const auto run = [&]<int Lines>() QM_LAMBDA {
          accumulate_rotated<R, m, Lines>(source, chunk, lookahead, v * kLanes, x + first, sums + first * kPanel);
        };
        // The passes are that many only if they are nearly full.
        if constexpr (m >= M - 1)
          if (passes >= kQuads)
            return run.template operator()<1>();
        run.template operator()<kQuads>();
      });
    };
    const StoredBytes stored{tile + offset, matrix.tile_bytes};
    if constexpr (Reused::kBiased)
      run_passes(PreparedBytes<R>(stored, chunk.blocks, chunk.rotated_blocks));
    else
      run_passes(stored);
  }
}

void multiply_rotated(const Matrix& matrix, int panel, const Input& input, float* sums) {
  const auto accumulate = input.tokens <= kPackedTokens ? accumulate_few_rotated : accumulate_many_rotated;
  RotatedChunk chunk;
  chunk.rotated_blocks = matrix.rotation.size / kBlock;
  for (int column = 0; column < matrix.columns; column += kChunk) {
    chunk.blocks = least(kChunk, matrix.columns - column) / kBlock;
    read_scales(matrix, panel, column, chunk);
    const QuantizedChunk* x = input.quantized + size_t(column / kChunk) * input.chunk_stride;
    accumulate(matrix, codes_of(matrix, panel), size_t(column) * kTile, chunk, x, input.tokens, sums);
  }
}

}  // namespace
}  // namespace qm
