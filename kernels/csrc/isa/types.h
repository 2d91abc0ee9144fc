// The vector types of an instruction set that is QM_LANES floats wide. The compiler supplies their operators.
#pragma once

#include <cstring>

#include "kernels.h"

#define QM_INLINE inline __attribute__((always_inline))
#define QM_LAMBDA __attribute__((always_inline))
#ifndef QM_UNROLL
#define QM_UNROLL _Pragma("GCC unroll 16")
#endif

// Everything that is compiled with instruction-set flags stays in an unnamed namespace. Otherwise the linker could
// keep one set's copy of an inline function for all of them.
namespace qm {
namespace {

constexpr int kLanes = QM_LANES;
using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
QM_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QM_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// How many vectors of rows and how many tokens a kernel keeps in registers.
struct Shape {
  int vectors, tokens;
};

}  // namespace
}  // namespace qm
