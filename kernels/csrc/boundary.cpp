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

bool is_minifloat(const std::vector<float>& table, int mantissa_bits) {
  const int half = int(table.size()) / 2;
  const int one = 1 << mantissa_bits;
  int scale;
  if (std::frexp(table[1], &scale) != 0.5f || std::abs(scale) > 32)
    return false;
  for (int code = 0; code < half; code++) {
    const float value = table[1] * (code < one ? float(code) : std::ldexp(float(one + code % one), code / one - 1));
    if (table[code] != value || table[half + code] != -value)
      return false;
  }
  return true;
}

}  // namespace

CheckedMatrix::CheckedMatrix(int rows, int columns, int bits, Buffer codes,
                             const std::map<std::string, LevelBuffer>& levels, int constant_zero,
                             const std::vector<float>& table, int rotation)
    : Matrix{.rows = rows,
             .columns = columns,
             .bits = bits,
             .type = codes.type,
             .scale = {},
             .minimum = {},
             .zero = {},
             .minifloat = {},
             .rotation = {}} {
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
      stretch = std::min(stretch, boundary & -boundary);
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
  require(bits ? scale[0].data != nullptr : levels.empty() && table.empty(), "codes, and only codes, have scales");
  require(minimum[0].data || !minimum[1].data, "a coarse minimum needs a fine one");
  require(is_float(scale[1].type) && is_float(minimum[1].type), "coarse levels are floats");
  if (!table.empty())
    bind_table(table);
  if (rotation)
    bind_rotation(rotation);
}

void CheckedMatrix::bind_rotation(int size) {
  check_rotation(size, columns);
  const bool has_block_scales = scale[0].regular_size == size && is_float(scale[0].type) && !scale[1].data;
  rotation = {size, bits == 8 && fits_int8() && has_one_zero(128) && has_block_scales};
}

void CheckedMatrix::bind(Level& level, const LevelBuffer& from) {
  const int groups = ceil_div(columns + from.offset, from.size);
  require(from.buffer.type != Type::kInt16, "only a KV cache holds int16");
  level.type = from.buffer.type;
  level.regular_size = from.offset ? 0 : from.size;
  level.panel_bytes = size_t(groups) * kPanel * size_of(level.type);
  check_size(from.buffer, level.panel_bytes * ceil_div(rows, kPanel));
  level.data = from.buffer.bytes.data();
  auto& of_stretch = groups_.emplace_back();
  for (int column = 0; column < ceil_div(columns, kBlock) * kBlock; column += stretch)
    of_stretch.push_back(std::min((column + from.offset) / from.size, groups - 1));
  level.group = of_stretch.data();
}

void CheckedMatrix::bind_table(const std::vector<float>& table) {
  require(table.size() == size_t(1) << bits, "a table has an entry for each code");
  for (const int width : {5, 8}) {
    const float half = float(1 << (width - 1));
    const auto fits = [&](float x) { return x == std::round(x) && x >= -half && x < half; };
    if ((bits == 3 || bits == 4) && std::ranges::all_of(table, fits)) {
      table_bits = width;
      std::ranges::transform(table, byte_table, [&](float x) { return uint8_t(x + half); });
      return;
    }
  }
  if (bits == 4) {
    table_ = table;
    float_table = table_.data();
    return;
  }
  for (const int mantissa_bits : {2, 3})
    if ((bits == 6 || (bits == 8 && mantissa_bits == 3)) && is_minifloat(table, mantissa_bits))
      minifloat = {bits - 1 - mantissa_bits, table[1 << mantissa_bits]};
  require(minifloat.exponent_bits, "a table holds 8 integers that fit int8, any 16 values, or E4M3, E3M2 or E2M3");
}

}  // namespace qm
