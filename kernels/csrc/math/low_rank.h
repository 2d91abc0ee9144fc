// The products of a low-rank adapter. Each token is summed alone, so its result does not depend on the batch.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

void reduce(const float* down, int rank, int columns, const float* const* x, int tokens, float* const* out) {
  constexpr int kRows = 4;
  constexpr int kTokens = kLanes == 16 ? 4 : 2;
  for (int first = 0; first < rank; first += kRows) {
    const float* rows[kRows];
    for (int r = 0; r < kRows; r++)
      rows[r] = down + size_t(least(first + r, rank - 1)) * columns;
    for (int token = 0; token < tokens; token += kTokens)
      with_constant<kTokens>(tokens - token, [&](auto constant) {
        constexpr int M = constant;
        F sums[kRows][M] = {};
        for_each_vector(columns, [&](auto at) QM_LAMBDA {
          QM_UNROLL for (int r = 0; r < kRows; r++) QM_UNROLL for (int m = 0; m < M; m++) sums[r][m] =
              fma(at.load(rows[r]), at.load(x[token + m]), sums[r][m]);
        });
        QM_UNROLL for (int r = 0; r < kRows; r++) QM_UNROLL for (int m = 0; m < M; m++)
            out[token + m][least(first + r, rank - 1)] = fold(sums[r][m], plus);
      });
  }
}

void expand(const float* up, int rank, const float* reduced, float* sums) {
  F added[kPanelVectors] = {};
  for (int r = 0; r < rank; r++)
    QM_UNROLL for (int v = 0; v < kPanelVectors; v++) added[v] =
        fma(load(up + r * kPanel + v * kLanes), splat(reduced[r]), added[v]);
  QM_UNROLL for (int v = 0; v < kPanelVectors; v++) store(sums + v * kLanes, load(sums + v * kLanes) + added[v]);
}

}  // namespace
}  // namespace qm
