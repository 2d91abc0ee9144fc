// Arm NEON with the dot product extension. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#define QM_LANES 4
#include "isa/types.h"

namespace qm {
namespace {

QM_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
QM_INLINE F maximum(F a, F b) { return a > b ? a : b; }
QM_INLINE I widen(const uint8_t* p) { return (I)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(p))))); }
QM_INLINE I widen(const int8_t* p) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p))))); }
QM_INLINE U widen(const uint16_t* p) { return vmovl_u16(vld1_u16(p)); }
QM_INLINE F load(const Half* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
QM_INLINE void store(Half* p, F x) { write(p, vcvt_f16_f32(x)); }

QM_INLINE void narrow(int8_t* p, I x) {
  const int16x4_t words = vmovn_s32(x);
  write(p, vget_lane_u32((uint32x2_t)vmovn_s16(vcombine_s16(words, words)), 0));
}

QM_INLINE U look_up(const uint8_t* table, U codes) { return (U)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }
QM_INLINE I add_pair(I sum, I a, I b) {
  const I low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return vaddq_s32(sum, vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
}
QM_INLINE I pinned(I x) { return x; }
QM_INLINE I add_quad(I sum, U codes, I x) { return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)x); }

constexpr bool kSignedCodes = true;
constexpr Shape kReusedShape = {4, 5};
constexpr int packed_vectors(int tokens) { return tokens == 1 ? 16 : 4; }
constexpr int kPackedTokens = 4;
constexpr int fetch_lead(int) { return 512; }
constexpr int float_vectors(int tokens) { return tokens <= 2 ? 8 : 4; }

}  // namespace
}  // namespace qm

#include "isa/quad_dot.h"
