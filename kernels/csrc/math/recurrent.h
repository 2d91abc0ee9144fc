// Recurrent layers. They go token by token, since a chunked scan would make a token's sums depend on its chunk.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, int n, float* out) {
  for_each_vector(n, [&](auto at) QM_LAMBDA {
    F sum = {};
    for (int tap = 0; tap < taps; tap++)
      sum = fma(at.load(inputs[tap]), at.load(weights + tap * stride), sum);
    at.store(out, sum);
  });
}

// Scans R vectors of the state's columns, which depend on no others. `tile` is [key_size, width], and stays in cache.
template <int R, bool Whole>
void scan_columns(const Scan& scan, int column, int width, float* __restrict tile) {
  const auto lanes = [width](int r) QM_LAMBDA { return Lanes<Whole>{r * kLanes, Whole ? kLanes : width}; };
  for (int token = 0; token < scan.tokens; token++) {
    const float* key = scan.keys + token * scan.key_stride;
    const float* query = scan.queries + token * scan.key_stride;
    const F kept = splat(scan.kept[token]);
    F change[R] = {};
    F result[R] = {};
    for (int i = 0; scan.corrects && i < scan.key_size; i++)
      QM_UNROLL for (int r = 0; r < R; r++) change[r] = fma(lanes(r).load(tile + i * width), splat(key[i]), change[r]);
    QM_UNROLL for (int r = 0; r < R; r++) {
      const F value = lanes(r).load(scan.values + token * scan.value_stride + column);
      change[r] = (value - change[r] * kept) * scan.rate[token];
      if (!scan.corrects)
        result[r] = value * scan.skip;
    }
    for (int i = 0; i < scan.key_size; i++)
      QM_UNROLL for (int r = 0; r < R; r++) {
        const F updated = fma(change[r], splat(key[i]), lanes(r).load(tile + i * width) * kept);
        lanes(r).store(tile + i * width, updated);
        result[r] = fma(updated, splat(query[i]), result[r]);
      }
    QM_UNROLL for (int r = 0; r < R; r++) lanes(r).store(scan.out + token * scan.value_stride + column, result[r]);
  }
}

void scan_head(const Scan& scan, float* state) {
  constexpr int kVectors = 4;
  for (int column = 0; column < scan.value_size;) {
    const int left = scan.value_size - column,
              width = left >= kVectors * kLanes ? kVectors * kLanes : least(left, kLanes);
    float* tile = state + size_t(column) * scan.key_size;
    if (width > kLanes)
      scan_columns<kVectors, true>(scan, column, width, tile);
    else
      scan_columns<1, false>(scan, column, width, tile);
    column += width;
  }
}

}  // namespace
}  // namespace qm
