// AVX-512 with VNNI. portable.h says what each name means.
#pragma once

#include "isa/x86_512.h"

namespace qm {
namespace {

QM_INLINE I pinned(I x) { return x; }

QM_INLINE I add_quad(I sum, U codes, I x) {
#ifdef QM_EMULATED
  return (I)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));  // GCC copies the sum around the intrinsic
  return sum;
#endif
}

QM_INLINE I add_pair(I sum, I a, I b) {
#ifdef QM_EMULATED
  return (I)((U)sum + (U)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#else
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

constexpr bool kSignedCodes = false;
constexpr Shape kReusedShape = {2, 6};  // the integer sums and the float ones all stay in registers

}  // namespace
}  // namespace qm

#include "isa/quad_dot.h"
