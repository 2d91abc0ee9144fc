// What crosses from Python, and the checks that it passes before a kernel sees it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "weight.h"

namespace qm {

inline void require(bool holds, const char* problem) {
  if (!holds)
    throw std::invalid_argument(problem);
}

// No width, count or position comes near this, so that their sums fit an int.
constexpr int kMaxExtent = 1 << 24;

inline void check_rotation(int size, int columns) {
  require((size == kLeastRotation || size == 2 * kLeastRotation || size == kChunk) && columns % size == 0,
          "a rotation has blocks of 64, 128 or 256 columns, and only whole ones");
}

struct Buffer {
  std::span<const uint8_t> bytes;
  Type type;
};

struct LevelBuffer {
  Buffer buffer;
  int size, offset;  // The size and offset of its groups, in columns.
};

// A Matrix whose buffers are known to be large enough. The buffers must outlive it.
class CheckedMatrix : public Matrix {
 public:
  // The levels are named "scale0", "scale1", "minimum0", "minimum1" and "zero".
  CheckedMatrix(int rows, int columns, int bits, Buffer codes, const std::map<std::string, LevelBuffer>& levels,
                int constant_zero, const std::vector<float>& table, int rotation);
  CheckedMatrix(const CheckedMatrix&) = delete;

 private:
  void bind(Level& level, const LevelBuffer& from);
  void bind_table(const std::vector<float>& table);
  void bind_rotation(int size);

  std::vector<std::vector<int32_t>> groups_;
  std::vector<float> table_;
};

}  // namespace qm
