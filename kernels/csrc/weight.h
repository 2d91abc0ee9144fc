// A packed matrix, as the kernels see it. quantmesh_kernels/packing.py draws the layout.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qm {

constexpr int kTile = 16;    // The rows in one 64-byte vector of codes.
constexpr int kPanel = 64;   // The rows that a thread takes at a time.
constexpr int kBlock = 32;   // The columns that are packed together, and whose activations share a scale.
constexpr int kChunk = 256;  // The columns whose scales are expanded at a time.
constexpr int kLine = 64;    // The bytes in a cache line.

// A matrix's columns may be rotated in blocks of this size, of twice that, or of a chunk.
constexpr int kLeastRotation = 64;

// How a matrix's columns are rotated, and so how its input must be.
struct Rotation {
  int size = 0;  // The columns in a block. Zero means no rotation.
  // A coarse matrix has codes of 8 bits about the middle one, and one scale for each block. So has its input.
  bool is_coarse = false;

  bool operator==(const Rotation&) const = default;
};

enum class Type { kFloat32, kFloat16, kBFloat16, kUint8, kInt8, kE4M3, kE8M0, kInt16 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
// Two int16 in one lane.
struct Pair {
  int32_t bits;
};
struct E4M3 {
  uint8_t bits;
};
struct E8M0 {
  uint8_t bits;
};

// A sign, an exponent and a mantissa, from the highest bit down, with subnormals and without infinity or NaN.
struct Minifloat {
  int exponent_bits = 0;
  float least_normal = 0;
};

constexpr size_t size_of(Type type) {
  if (type == Type::kFloat32)
    return 4;
  return type == Type::kFloat16 || type == Type::kBFloat16 || type == Type::kInt16 ? 2 : 1;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One level of scales, zeros or minimums.
struct Level {
  const uint8_t* data = nullptr;  // [panel, group, 64]; null when the matrix has no such level
  Type type = Type::kFloat32;
  size_t panel_bytes = 0;
  const int32_t* group = nullptr;  // The group of each stretch of columns.
  int regular_size = 0;            // The size of its groups, if the first is whole.
};

// weight = scale[0] * scale[1] * (table[code] - zero) - minimum[0] * minimum[1]
struct Matrix {
  int rows = 0;
  int columns = 0;
  int bits = 0;              // Zero means dense values of `type`.
  Type type = Type::kUint8;  // The type that `codes` points at.
  // No group boundary falls inside this many columns. It is a power of two, from 16.
  int stretch = kChunk;
  const uint8_t* codes = nullptr;
  size_t tile_bytes = 0;
  Level scale[2], minimum[2], zero;
  float constant_zero = 0;
  // A table holds small integers, or the values of a minifloat, or any 16 floats.
  int table_bits = 0;           // A table of integers has 5 or 8 bits.
  uint8_t byte_table[16] = {};  // Each integer plus 2^(table_bits - 1).
  Minifloat minifloat;
  const float* float_table = nullptr;
  Rotation rotation;

  bool has_one_zero(int code) const { return !zero.data && !minimum[0].data && constant_zero == float(code); }
  bool fits_int8() const {
    return bits && !minifloat.exponent_bits && !float_table && (!table_bits || has_one_zero(0));
  }
};

}  // namespace qm
