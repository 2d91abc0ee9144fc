// AMX's tile registers, for products of bytes. They are written as assembly, since GCC 12's intrinsics do not say which
// memory they read, and it then drops the stores before them.
#pragma once

#include "isa/types.h"

namespace qm {
namespace {

// Two sets of registers take turns, since the processor does not rename them. Each has two tiles of sums and one of
// activations. The two tiles of codes are shared.
constexpr int kSetTiles = 2;
constexpr int sums_tile(int set, int r) { return kSetTiles * set + r; }
constexpr int input_tile(int set) { return 4 + set; }
constexpr int codes_tile(int r) { return 6 + r; }

// While it lasts, this thread's tiles are shaped for so many tokens, and a block of columns. It then restores their
// shapes, since another library may set its own only once.
class Tiles {
 public:
  explicit Tiles(int tokens) {
    asm volatile("sttilecfg %0" : "=m"(before_));
    Shapes shapes;
    for (int tile = 0; tile < 8; tile++) {
      shapes.rows[tile] = uint8_t(tile >= codes_tile(0) ? kBlock / 4 : tokens);
      shapes.row_bytes[tile] = uint16_t(tile >= input_tile(0) && tile < codes_tile(0) ? kBlock : kLine);
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Tiles() { asm volatile("ldtilecfg %0" : : "m"(before_)); }

 private:
  struct alignas(kLine) Shapes {
    uint8_t palette = 1, reserved[15] = {};  // palette 0 stands for tiles that are not in use
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  Shapes before_;
};

template <int Tile>
QM_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
QM_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(size_t(kLine)), "i"(Tile) : "memory");
}

// sums[token, row] = input[token, column] times codes[column / 4, row, 4]
template <int Sums, int Input, int Codes, bool SignedCodes>
QM_INLINE void multiply_tiles() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Sums));
  if constexpr (SignedCodes)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Codes));
  else
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Codes));
}

}  // namespace
}  // namespace qm
