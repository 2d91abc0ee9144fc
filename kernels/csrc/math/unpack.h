// Reads the packed layout: codes into bytes, and the levels of scale, zero and minimum into two floats per stretch.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

constexpr int kQuads = kBlock / 4;
constexpr int kChunkBlocks = kChunk / kBlock;

// Where vector `v` of a panel's rows begins, given the distance between tiles. Each row takes `row_size`.
constexpr size_t vector_offset(int v, size_t tile_size, size_t row_size) {
  return v / kTileVectors * tile_size + v % kTileVectors * kLanes * row_size;
}

// Four columns of codes, a byte each, from a block. `quad` must be known at compile time for this to be fast.
// The fields are a recursion, because GCC does not always unroll a loop over them.
template <int Bits, int Width = 8, int Low = 0>
QM_INLINE U unpack(const uint8_t* block, int quad) {
  if constexpr (Width == 0) {
    return U{};
  } else if constexpr (!(Bits & Width)) {
    return unpack<Bits, Width / 2, Low>(block, quad);
  } else {
    const U stored = read<U>(block + (Low + quad * Width / 8) * kLine);
    const int shift = quad * Width % 8;
    const U field = shift > Low ? stored >> (shift - Low) : stored << (Low - shift);
    return (field & (0x01010101u * ((1 << Width) - 1) << Low)) | unpack<Bits, Width / 2, Low + Width>(block, quad);
  }
}

QM_INLINE int blocks_of(const Matrix& matrix) { return ceil_div(matrix.columns, kBlock); }

QM_INLINE const uint8_t* codes_of(const Matrix& matrix, int panel) {
  return matrix.codes + size_t(panel) * (kPanel / kTile) * matrix.tile_bytes;
}

// weight = scale * code - offset, for the stretches of one chunk of one panel.
struct alignas(kLine) Scales {
  float scale[kChunk / 16][kPanel];
  float offset[kChunk / 16][kPanel];
  int stretch_bits;

  QM_INLINE int at(int column) const { return column >> stretch_bits; }
  QM_INLINE F scale_of(int stretch, int row) const { return load(scale[stretch] + row); }
  QM_INLINE F offset_of(int stretch, int row) const { return load(offset[stretch] + row); }
  QM_INLINE void read_ahead(int) const {}
};

template <class T>
QM_INLINE const T* group_of(const Level& level, int panel, int stretch) {
  return reinterpret_cast<const T*>(level.data + panel * level.panel_bytes) + size_t(level.group[stretch]) * kPanel;
}

// The same values as `Scales`, read where they are needed, so that one token's codes go on streaming meanwhile. It
// suits K-quants: a byte for each span, and a float16 for each chunk.
template <int Span, bool Offsets>
struct ByteScales {
  using Byte = std::conditional_t<Offsets, uint8_t, int8_t>;

  static bool suits(const Matrix& matrix) {
    const auto fits = [](const Level(&pair)[2]) {
      return pair[0].regular_size == Span && pair[0].type == (Offsets ? Type::kUint8 : Type::kInt8) &&
             pair[1].regular_size == kChunk && pair[1].type == Type::kFloat16;
    };
    return matrix.stretch == Span && matrix.columns % kBlock == 0 && fits(matrix.scale) &&
           (!Offsets || (fits(matrix.minimum) && !matrix.zero.data && matrix.constant_zero == 0));
  }

  QM_INLINE ByteScales(const Matrix& matrix, int panel, int block) {
    const int stretch = at(block * kBlock);
    QM_UNROLL for (int i = 0; i <= Offsets; i++) {
      const Level* pair = i ? matrix.minimum : matrix.scale;
      fine[i] = group_of<Byte>(pair[0], panel, stretch);
      const Half* values = group_of<Half>(pair[1], panel, stretch);
      prefetch(values + 2 * kPanel, kPanel * sizeof(Half));
      QM_UNROLL for (int v = 0; v < kPanelVectors; v++) coarse[i][v] = load(values + v * kLanes);
    }
  }

  static QM_INLINE int at(int column) { return column / Span; }
  QM_INLINE F scale_of(int span, int row) const {
    return load(fine[0] + span * kPanel + row) * coarse[0][row / kLanes];
  }
  QM_INLINE F offset_of(int span, int row) const {
    return load(fine[1] + span * kPanel + row) * coarse[1][row / kLanes];
  }
  QM_INLINE void read_ahead(int span) const {
    QM_UNROLL for (int i = 0; i <= Offsets; i++) prefetch(fine[i] + (span + 8) * kPanel, kPanel);
  }

  F coarse[2][kPanelVectors];
  const Byte* fine[2];
};

// Calls use(stretch, vector, value) with the product of two levels, of which the coarse one may be absent.
template <class Use>
QM_INLINE void for_each_product(const Level& fine, const Level& coarse, int panel, int first, int count, Use use) {
  with_type(fine.type, [&]<class T>(T) QM_LAMBDA {
    F factor[kPanelVectors];
    QM_UNROLL for (F& f : factor) f = splat(1.0f);
    for (int s = 0; s < count; s++) {
      if (coarse.data && (s == 0 || coarse.group[first + s] != coarse.group[first + s - 1]))
        with_float_type(coarse.type, [&]<class C>(C) QM_LAMBDA {
          const C* values = group_of<C>(coarse, panel, first + s);
          prefetch(values + 2 * kPanel, kPanel * sizeof(C));
          QM_UNROLL for (int v = 0; v < kPanelVectors; v++) factor[v] = load(values + v * kLanes);
        });
      const T* values = group_of<T>(fine, panel, first + s);
      prefetch(values + 16 * kPanel, kPanel * sizeof(T));
      QM_UNROLL for (int v = 0; v < kPanelVectors; v++) use(s, v * kLanes, load(values + v * kLanes) * factor[v]);
    }
  });
}

// `shift` is what the caller's codes exceed the true ones by.
template <bool Offsets>
void expand_scales(const Matrix& matrix, int panel, int block, int blocks, float shift, Scales& out) {
  out.stretch_bits = __builtin_ctz(matrix.stretch);
  const int first = out.at(block * kBlock);
  const int count = out.at(blocks * kBlock - 1) + 1;
  const F zero = splat(matrix.constant_zero + shift);
  const bool plain_minimum = matrix.minimum[0].data && !matrix.zero.data && zero[0] == 0;
  if (plain_minimum || !Offsets) {
    for_each_product(matrix.scale[0], matrix.scale[1], panel, first, count,
                     [&](int s, int at, F scale) QM_LAMBDA { store(out.scale[s] + at, scale); });
    if (Offsets)
      for_each_product(matrix.minimum[0], matrix.minimum[1], panel, first, count,
                       [&](int s, int at, F minimum) QM_LAMBDA { store(out.offset[s] + at, minimum); });
    return;
  }
  for_each_product(matrix.scale[0], matrix.scale[1], panel, first, count, [&](int s, int at, F scale) QM_LAMBDA {
    store(out.scale[s] + at, scale);
    store(out.offset[s] + at, scale * zero);
  });
  if (matrix.zero.data)
    for_each_product(matrix.zero, Level{}, panel, first, count, [&](int s, int at, F group_zero) QM_LAMBDA {
      store(out.offset[s] + at, load(out.scale[s] + at) * (zero + group_zero));
    });
  if (matrix.minimum[0].data)
    for_each_product(matrix.minimum[0], matrix.minimum[1], panel, first, count,
                     [&](int s, int at, F minimum)
                         QM_LAMBDA { store(out.offset[s] + at, load(out.offset[s] + at) + minimum); });
}

}  // namespace
}  // namespace qm
