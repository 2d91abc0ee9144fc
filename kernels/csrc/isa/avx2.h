// AVX2. portable.h says what each name means.
#pragma once

#include "isa/x86_256.h"

namespace qm {
namespace {

QM_INLINE I pair_sums(U magnitudes, I x) { return (I)_mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)x); }
QM_INLINE I add_halves(I words) { return (I)_mm256_madd_epi16((__m256i)words, _mm256_set1_epi16(1)); }
QM_INLINE I add_pair(I sum, I a, I b) {
  // With an intrinsic for the addition, GCC sums into another register and copies the result back.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}
QM_INLINE U magnitudes_of(U bytes) { return (U)_mm256_abs_epi8((__m256i)bytes); }
QM_INLINE I with_signs(I x, U signs) { return (I)_mm256_sign_epi8((__m256i)x, (__m256i)signs); }

constexpr Shape reused_shape(int bits, bool centred) { return {2, bits <= 4 || bits == 8 || centred ? 4 : 3}; }

}  // namespace
}  // namespace qm

#include "isa/pair_dot.h"
