// Rounds weights column by column, and moves each one's error into the columns that are still to come, as GPTQ does.
//
// A lane is a row, and no sum crosses lanes. So every instruction set that fuses its multiply-add gives the same codes.
#pragma once

#include "math/float_product.h"

namespace qm {
namespace {

// This many vectors are rounded together, so that their chains of instructions overlap.
constexpr int kRoundedVectors = 4;

// Columns that share a scale, with what the earlier pieces' errors add to them.
struct Piece {
  int first, count;
  const float* added;     // [column, 64]
  const float* feedback;  // [column, stride], at the piece's own columns
  size_t stride;
};

QM_INLINE F nearest_integer(F x, F low, F high) {
  return ((x < low ? low : x > high ? high : x) + kRounder) - kRounder;
}

QM_INLINE F inverse_of(F x) { return (F)((I)x & 0x7fffffff) > 1e-37f ? 1.0f / x : F{}; }

// Rounds a piece of some rows with one scale each, and gives the losses. With `errors`, it also keeps the result.
template <bool Table>
void round_piece(const Rounding& job, const Piece& piece, int row, const F* scales, F* losses, float* errors) {
  constexpr int R = kRoundedVectors;
  const float top = float((1 << job.bits) - 1);
  float bounds[16] = {};
  if (Table)
    for (int code = 1; code < 1 << job.bits; code++)
      bounds[code] = (job.table[code - 1] + job.table[code]) / 2;
  F own_errors[kMostPiece][R];
  F scale[R];
  F inverse[R];
  F zero[R];
  F loss[R] = {};
  QM_UNROLL for (int r = 0; r < R; r++) {
    inverse[r] = inverse_of(scale[r] = scales[r]);
    zero[r] = splat(float(1 << (job.bits - 1)));
  }
  for (int j = 0; j < piece.count; j++) {
    const size_t at = size_t(piece.first + j) * kPanel + row;
    F target[R];
    QM_UNROLL for (int r = 0; r < R; r++) target[r] =
        load(job.values + at + r * kLanes) + load(piece.added + j * kPanel + row + r * kLanes);
    for (int i = 0; job.feedback && i < j; i++) {
      const F share = splat(piece.feedback[j * piece.stride + i]);
      QM_UNROLL for (int r = 0; r < R; r++) target[r] = fma(own_errors[i][r], share, target[r]);
    }
    QM_UNROLL for (int r = 0; r < R; r++) {
      if (job.given_scales) {
        inverse[r] = inverse_of(scale[r] = load(job.given_scales + at + r * kLanes));
        zero[r] = load(job.given_zeros + at + r * kLanes);
      }
      const F steps = target[r] * inverse[r];
      F code, level;
      if constexpr (Table) {
        U index = {};
        for (uint32_t step = 1 << (job.bits - 1); step; step /= 2)
          index = steps > look_up_floats(bounds, index + step) ? index + step : index;
        code = to_float((I)index);
        level = look_up_floats(job.table, index);
      } else {
        level = nearest_integer(steps, -zero[r], top - zero[r]);
        code = level + zero[r];
      }
      const F rounded = level * scale[r];
      const F miss = target[r] - rounded;
      own_errors[j][r] = load(job.values + at + r * kLanes) - rounded;
      loss[r] = fma(miss * job.importance[piece.first + j], miss, loss[r]);
      if (!errors)
        continue;
      store(job.codes + at + r * kLanes, code);
      store(errors + vector_offset(row / kLanes + r, size_t(job.columns) * kTile, 1) + (piece.first + j) * kTile,
            own_errors[j][r]);
    }
  }
  QM_UNROLL for (int r = 0; r < R; r++) losses[r] = loss[r];
}

// Tries each scale on the whole piece, feedback included, and writes the best as it is stored.
template <bool Table>
void choose_scales(const Rounding& job, const Piece& piece, int index, int row, F* best) {
  constexpr int R = kRoundedVectors;
  const size_t at = size_t(index) * kPanel + row;
  F largest[R] = {};
  F least_loss[R] = {};
  for (int j = 0; j < piece.count; j++)
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int first_row = row + r * kLanes;
      const F x =
          load(job.values + size_t(piece.first + j) * kPanel + first_row) + load(piece.added + j * kPanel + first_row);
      largest[r] = ((I)x & 0x7fffffff) > ((I)largest[r] & 0x7fffffff) ? x : largest[r];
    }
  for (int attempt = 0; attempt < job.ratio_count; attempt++) {
    F stored[R], scales[R], losses[R];
    QM_UNROLL for (int r = 0; r < R; r++) {
      const F wanted = largest[r] * job.ratios[attempt];
      if (job.units) {
        const F unit = load(job.units + at + r * kLanes);
        const F most = splat(float(job.most_units));
        stored[r] = nearest_integer(wanted * inverse_of(unit), -most - 1.0f, most);
        scales[r] = stored[r] * unit;
      } else {
        Half halves[kLanes];
        store(halves, wanted);
        scales[r] = stored[r] = load(halves);
      }
    }
    round_piece<Table>(job, piece, row, scales, losses, nullptr);
    QM_UNROLL for (int r = 0; r < R; r++) {
      float* kept = job.scales + at + r * kLanes;
      const I is_better = attempt ? losses[r] < least_loss[r] : ~I{};
      least_loss[r] = is_better ? losses[r] : least_loss[r];
      best[r] = is_better ? scales[r] : best[r];
      store(kept, is_better ? stored[r] : load(kept));
    }
  }
}

// Widens a piece's rows of the feedback, and adds up what the earlier errors make of them.
void gather_feedback(const Rounding& job, const Piece& piece, const float* errors, float* rows, float* added) {
  for (int j = 0; j < piece.count; j++) {
    const size_t column = piece.first + j;
    const Half* from = job.feedback + column * (column - 1) / 2;
    for_each_vector(int(column), [&](auto at) QM_LAMBDA {
      Half halves[kLanes] = {};
      std::memcpy(halves, from + at.at, at.count * sizeof(Half));
      at.store(rows + j * piece.stride, load(halves));
    });
  }
  for (int column = 0; column < piece.first; column += kStep)
    accumulate_panel(errors + column * kTile, size_t(job.columns) * kTile, least(kStep, piece.first - column),
                     rows + column, piece.stride, piece.count, added);
}

template <bool Table>
void round_pieces(const Rounding& job, float* scratch) {
  float *errors = scratch, *rows = scratch + size_t(job.columns) * kPanel;  // the errors are a dense panel
  alignas(kLine) float added[kMostPiece * kPanel];
  std::memset(job.losses, 0, kPanel * sizeof(float));
  for (int index = 0, first = 0; index < job.pieces; first = job.ends[index++]) {
    const Piece piece{first, job.ends[index] - first, added, rows + first, size_t(job.columns)};
    std::memset(added, 0, piece.count * kPanel * sizeof(float));
    if (job.feedback)
      gather_feedback(job, piece, errors, rows, added);
    for (int row = 0; row < kPanel; row += kRoundedVectors * kLanes) {
      F scales[kRoundedVectors] = {};
      F losses[kRoundedVectors];
      if (!job.given_scales)
        choose_scales<Table>(job, piece, index, row, scales);
      round_piece<Table>(job, piece, row, scales, losses, errors);
      QM_UNROLL for (int r = 0; r < kRoundedVectors; r++)
          store(job.losses + row + r * kLanes, load(job.losses + row + r * kLanes) + losses[r]);
    }
  }
}

void round_panel(const Rounding& job, float* scratch) {
  job.table ? round_pieces<true>(job, scratch) : round_pieces<false>(job, scratch);
}

}  // namespace
}  // namespace qm
