// The integer family on AMX, for many tokens. Tiles give the exact sums of each block, and vectors scale them in the
// same order as for one token, so the results are the same to the last bit. That scaling takes most of the time.
#pragma once

#include "isa/amx.h"
#include "math/unpack.h"

namespace qm {
namespace {

constexpr int kTileTokens = 12;       // A pass has as many tokens as can keep their float sums in registers.
constexpr int kLeastTileTokens = 44;  // For fewer tokens, VNNI is as fast.
constexpr int kPassSteps = kPanelVectors / kSetTiles;  // The steps for each block.

// A chunk of a panel, a byte for each code. Centred codes are signed.
struct TileCodes {
  U quads[kPanelVectors][kChunkBlocks * kQuads];
};

// Prefetches the next chunk's codes, a few lines of each of a panel's vectors at every step.
struct TileFetch {
  const uint8_t *at, *end;
  size_t tile_bytes;
  int lines;

  QM_INLINE void operator()() {
    for (int line = 0; line < lines && at < end; line++, at += kLine)
      QM_UNROLL for (int v = 0; v < kPanelVectors; v++) prefetch<2>(at + v * tile_bytes, 1);
  }
};

// The integer sums of a pass. A step is one block of two vectors of rows. Tiles take long to reach memory, so they run
// some steps ahead of whoever reads them.
template <bool Centred>
class TileSums {
 public:
  QM_INLINE TileSums(const TileCodes& codes, int blocks, const QuantizedChunk* x)
      : codes_(codes), blocks_(blocks), x_(x) {
    QM_UNROLL for (unsigned i = 0; i < kLead; i++) advance();
  }

  // The next step's, as [vector, token].
  QM_INLINE const auto& next() {
    advance();
    return ring_[(step_ - 1 - kLead) % kRing];
  }

 private:
  static constexpr unsigned kLead = 3;
  static constexpr unsigned kRing = 4;

  QM_INLINE void advance() { step_ % 2 ? advance_with<1>() : advance_with<0>(); }

  // Multiplies one step in a set of tiles, and stores the step before it from the other.
  template <int Set>
  QM_INLINE void advance_with() {
    static_assert(kPassSteps == 2);
    if (step_ < kPassSteps * blocks_) {
      const unsigned half = step_ >= blocks_;
      const unsigned block = step_ - half * blocks_;
      load_tile<input_tile(Set)>(x_->values + block * kBlock, sizeof *x_);
      load_tile<codes_tile(0)>(codes_.quads[kSetTiles * half] + block * kQuads, kLine);
      multiply_tiles<sums_tile(Set, 0), input_tile(Set), codes_tile(0), Centred>();
      load_tile<codes_tile(1)>(codes_.quads[kSetTiles * half + 1] + block * kQuads, kLine);
      multiply_tiles<sums_tile(Set, 1), input_tile(Set), codes_tile(1), Centred>();
    }
    if (step_ > 0 && step_ <= kPassSteps * blocks_) {
      store_tile<sums_tile(1 - Set, 0)>(ring_[(step_ - 1) % kRing][0]);
      store_tile<sums_tile(1 - Set, 1)>(ring_[(step_ - 1) % kRing][1]);
    }
    step_++;
  }

  I ring_[kRing][kSetTiles][kTileTokens];
  const TileCodes& codes_;
  const unsigned blocks_;
  const QuantizedChunk* const x_;
  unsigned step_ = 0;
};

// Adds one chunk's share to the sums of a pass's tokens, but for the first `done`.
template <bool Centred>
__attribute__((noinline)) void accumulate_tiles(const TileCodes& codes, TileFetch& fetch, const Scales& scales,
                                                int blocks, const QuantizedChunk* x, int done, float* sums) {
  TileSums<Centred> tiles(codes, blocks, x);
  for (int row = 0; row < kPanel; row += kSetTiles * kLanes) {
    F held[kSetTiles][kTileTokens];
    QM_UNROLL for (int r = 0; r < kSetTiles; r++) QM_UNROLL for (int m = 0; m < kTileTokens; m++) held[r][m] =
        load(sums + m * kPanel + row + r * kLanes);
    for (int block = 0; block < blocks; block++) {
      const auto& totals = tiles.next();
      fetch();
      const int stretch = scales.at(block * kBlock);
      QM_UNROLL for (int m = 0; m < kTileTokens; m++) {
        const F step = splat(x[m].scale[block]);
        const F sum = splat(x[m].sum32[block]);
        QM_UNROLL for (int r = 0; r < kSetTiles; r++) {
          const int at = row + r * kLanes;
          const F before = Centred ? held[r][m] : fma(-scales.offset_of(stretch, at), sum, held[r][m]);
          held[r][m] = fma(to_float(totals[r][m]), scales.scale_of(stretch, at) * step, before);
        }
      }
    }
    QM_UNROLL for (int m = 0; m < kTileTokens; m++) {
      if (m < done)
        continue;
      QM_UNROLL for (int r = 0; r < kSetTiles; r++) store(sums + m * kPanel + row + r * kLanes, held[r][m]);
    }
  }
}

// The last pass goes back over some tokens, so that all have the same shape.
template <class Codes>
void accumulate_with_tiles(const Codes codes, const Scales& scales, int blocks, const QuantizedChunk* x, int tokens,
                           float* sums) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(U))));
  TileCodes unpacked;
  for (int v = 0; v < kPanelVectors; v++)
    for (int block = 0; block < blocks; block++)
      QM_UNROLL for (int q = 0; q < kQuads; q++) unpacked.quads[v][block * kQuads + q] =
          (U)((Bytes)codes.bytes(v, block, q) - uint8_t(Codes::Product::kCentre));

  const int bytes = blocks * Codes::kBlockBytes;
  const int steps = ceil_div(tokens, kTileTokens) * kPassSteps * blocks;
  const uint8_t* following = codes.start + codes.ahead;
  TileFetch fetch{following, following + bytes, codes.tile_bytes, ceil_div(bytes / kLine, steps)};
  for (int next = 0; next < tokens; next += kTileTokens) {
    const int first = least(next, tokens - kTileTokens);
    accumulate_tiles<Codes::kCentred>(unpacked, fetch, scales, blocks, x + first, next - first, sums + first * kPanel);
  }
}

}  // namespace
}  // namespace qm
