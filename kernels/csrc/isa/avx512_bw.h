// AVX-512 without VNNI, as on Skylake servers. portable.h says what each name means.
#pragma once

#include "isa/x86_512.h"

namespace qm {
namespace {

QM_INLINE I pinned(I x) {
#ifndef QM_EMULATED
  asm volatile("" : "+v"(x));
#endif
  return x;
}

QM_INLINE I pair_sums(U magnitudes, I x) { return (I)_mm512_maddubs_epi16((__m512i)magnitudes, (__m512i)x); }
QM_INLINE I add_halves(I words) { return (I)_mm512_madd_epi16((__m512i)words, _mm512_set1_epi16(1)); }
QM_INLINE I add_pair(I sum, I a, I b) { return pinned((I)((U)sum + (U)_mm512_madd_epi16((__m512i)a, (__m512i)b))); }
QM_INLINE U magnitudes_of(U bytes) { return (U)_mm512_abs_epi8((__m512i)bytes); }
QM_INLINE I with_signs(I x, U signs) {
  return (I)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)signs), __m512i{}, (__m512i)x);
}

constexpr Shape reused_shape(int bits, bool) { return bits <= 4 ? Shape{4, 4} : Shape{2, 4}; }

}  // namespace
}  // namespace qm

#include "isa/pair_dot.h"
