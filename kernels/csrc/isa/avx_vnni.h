// AVX-VNNI. portable.h says what each name means.
#pragma once

#ifdef QM_EMULATED  // for tests on a machine without it
#include <simde/x86/avx512/dpbusd.h>
#endif

#include "isa/x86_256.h"

namespace qm {
namespace {

QM_INLINE I add_quad(I sum, U codes, I x) {
#ifdef QM_EMULATED
  return (I)simde_mm256_dpbusd_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));  // GCC copies the sum around the intrinsic
  return sum;
#endif
}

QM_INLINE I add_pair(I sum, I a, I b) {
#ifdef QM_EMULATED
  return (I)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#endif
}

constexpr bool kSignedCodes = false;
constexpr Shape kReusedShape = {2, 6};  // enough sums to hide the instruction's latency

}  // namespace
}  // namespace qm

#include "isa/quad_dot.h"
