// Rotates a row of activations in blocks, as quantmesh_kernels/rotation.py rotated the columns of a matrix.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

// The Rudin-Shapiro sequence.
struct Signs {
  alignas(kLine) float values[kChunk];

  constexpr Signs() : values{} {
    for (unsigned i = 0; i < kChunk; i++)
      values[i] = __builtin_parity(i & i >> 1) ? -1.0f : 1.0f;
  }
};
constexpr Signs kSigns;

// The stages of a Hadamard transform that pair two lanes of one vector.
template <int Distance = 1>
QM_INLINE F transform_lanes(F x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    F partners, signs;
    QM_UNROLL for (int i = 0; i < kLanes; i++) {
      partners[i] = x[i ^ Distance];
      signs[i] = i & Distance ? -1.0f : 1.0f;
    }
    return transform_lanes<2 * Distance>(fma(x, signs, partners));
  }
}

// The stages that pair two vectors.
template <int Vectors>
QM_INLINE void transform_vectors(F* x) {
  if constexpr (Vectors > 1) {
    constexpr int kHalf = Vectors / 2;
    transform_vectors<kHalf>(x);
    transform_vectors<kHalf>(x + kHalf);
    QM_UNROLL for (int v = 0; v < kHalf; v++) {
      const F difference = x[v] - x[v + kHalf];
      x[v] += x[v + kHalf];
      x[v + kHalf] = difference;
    }
  }
}

template <int Size>
QM_INLINE void rotate_block(const float* x, F (&out)[Size / kLanes]) {
  constexpr int kVectors = Size / kLanes;
  const float norm = 1 / __builtin_sqrtf(Size);
  QM_UNROLL for (int v = 0; v < kVectors; v++) {
    out[v] = transform_lanes(load(x + v * kLanes) * (load(kSigns.values + v * kLanes) * norm));
  }
  transform_vectors<kVectors>(out);
  QM_UNROLL for (int v = 0; v < kVectors; v++) out[v] *= load(kSigns.values + v * kLanes);
}

// Calls use(first column, vectors) with each rotated block of a row.
template <class Use>
QM_INLINE void for_each_rotated_block(const float* x, int columns, int rotation, Use use) {
  const auto run = [&]<int Size>() QM_LAMBDA {
    for (int column = 0; column < columns; column += Size) {
      F rotated[Size / kLanes];
      rotate_block<Size>(x + column, rotated);
      use(column, rotated);
    }
  };
  if (rotation == kChunk)
    run.template operator()<kChunk>();
  else if (rotation == kChunk / 2)
    run.template operator()<kChunk / 2>();
  else
    run.template operator()<kLeastRotation>();
}

void rotate(const float* x, int columns, int rotation, float* out) {
  for_each_rotated_block(x, columns, rotation, [&](int column, const auto& rotated) QM_LAMBDA {
    std::memcpy(out + column, rotated, sizeof rotated);
  });
}

// A rotated block has one scale and one sum. They take the places of those of its first 32 values.
void quantize_rotated(const float* x, int columns, int rotation, QuantizedChunk* out, size_t chunk_stride) {
  for_each_rotated_block(x, columns, rotation, [&]<int Vectors>(int column, const F(&rotated)[Vectors]) QM_LAMBDA {
    // Compared as integers, a NaN is the largest, so it reaches the scale and is not lost.
    I top = {};
    QM_UNROLL for (int v = 0; v < Vectors; v++) top = larger(top, (I)rotated[v] & 0x7fffffff);
    const int32_t top_bits = fold(top, larger);
    const float largest = read<float>(&top_bits);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;

    QuantizedChunk& chunk = out[column / kChunk * chunk_stride];
    const int first = column % kChunk;
    U total = {};
    QM_UNROLL for (int v = 0; v < Vectors; v++) {
      const U rounded = (U)(rotated[v] * inverse + kRounder) - (U)splat(kRounder);
      narrow(chunk.values + first + v * kLanes, (I)rounded);
      total += rounded;
    }
    chunk.scale[first / kBlock] = largest / 127;
    chunk.start32[first / kBlock] = centring_term(int32_t(fold(total, plus)), 0);
  });
}

}  // namespace
}  // namespace qm
