#include <algorithm>
#include <cmath>

#include "boundary.h"

namespace qm {
namespace {

bool is_float(Type type) { return type == Type::kFloat32 || type == Type::kFloat16 || type == Type::kBFloat16; }

void check_size(const Buffer& buffer, size_t bytes) {
  require(buffer.bytes.size() == bytes, "an array's size does not fit the matrix's shape");
  require(reinterpret_cast<uintptr_t>(buffer.bytes.data()) % size_of(buffer.type) == 0, "an array is misaligned");
}

}  // namespace

CheckedMatrix::CheckedMatrix(int rows, int columns, int bits, Buffer codes,
                             const std::map<std::string, LevelBuffer>& levels, int constant_zero,
                             std::vector<float> table)
    : Matrix{
          .rows = rows, .columns = columns, .bits = bits, .type = codes.type, .scale = {}, .minimum = {}, .zero = {}},
      table_(std::move(table)) {
  require(rows > 0 && rows <= kMaxExtent && columns > 0 && columns <= kMaxExtent, "a matrix's shape is out of range");
  require(bits >= 0 && bits <= 8, "codes have 1 to 8 bits");
  require(bits ? type == Type::kUint8 : is_float(type), "codes are uint8, and dense values are floats");
  tile_bytes = bits ? size_t(ceil_div(columns, kBlock)) * bits * kLine : size_t(columns) * kTile * size_of(type);
  check_size(codes, tile_bytes * ceil_div(rows, kPanel) * (kPanel / kTile));
  this->codes = codes.bytes.data();
  this->constant_zero = float(constant_zero);

  for (const auto& [name, level] : levels) {
    require(level.size > 0 && level.size <= kMaxExtent && level.offset >= 0 && level.offset < level.size,
            "a group's size or offset is out of range");
    for (int boundary = level.size - level.offset; boundary < columns; boundary += level.size) {
      require(boundary % 16 == 0, "groups must begin on multiples of 16 columns");
      if (boundary % 32) span = 16;
    }
  }
  const std::map<std::string, Level*> places = {{"scale0", &scale[0]},
                                                {"scale1", &scale[1]},
                                                {"minimum0", &minimum[0]},
                                                {"minimum1", &minimum[1]},
                                                {"zero", &zero}};
  for (const auto& [name, level] : levels) {
    require(places.contains(name), "a level's name is unknown");
    bind(*places.at(name), level);
  }
  require(bits ? scale[0].data != nullptr : levels.empty() && table_.empty(), "codes, and only codes, have scales");
  require(minimum[0].data || !minimum[1].data, "a coarse minimum needs a fine one");
  require(is_float(scale[1].type) && is_float(minimum[1].type), "coarse levels are floats");
  fits_int8 = bits > 0;
  if (!table_.empty()) bind_table();
}

void CheckedMatrix::bind(Level& level, const LevelBuffer& from) {
  const int groups = ceil_div(columns + from.offset, from.size);
  level.type = from.buffer.type;
  level.panel_bytes = size_t(groups) * kPanel * size_of(level.type);
  check_size(from.buffer, level.panel_bytes * ceil_div(rows, kPanel));
  level.data = from.buffer.bytes.data();
  auto& of_span = groups_.emplace_back();
  for (int column = 0; column < ceil_div(columns, kBlock) * kBlock; column += span)
    of_span.push_back(std::min((column + from.offset) / from.size, groups - 1));
  level.group = of_span.data();
}

void CheckedMatrix::bind_table() {
  require(table_.size() == size_t(1) << bits, "a table has an entry for each code");
  table = table_.data();
  fits_int8 =
      bits <= 4 && std::ranges::all_of(table_, [](float x) { return x == std::round(x) && x >= -128 && x < 128; });
  if (fits_int8) std::ranges::transform(table_, byte_table, [](float x) { return uint8_t(x + 128); });
}

}  // namespace qm
