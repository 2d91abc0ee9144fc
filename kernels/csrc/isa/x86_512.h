// What the instruction sets of 512 bits share: AVX-512 F, BW, DQ and VL.
#pragma once

#ifdef QM_EMULATED
#include "isa/simde_512.h"
#else
#include <immintrin.h>
#endif

#define QM_LANES 16
#include "isa/types.h"

namespace qm {
namespace {

QM_INLINE F fma(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
QM_INLINE F maximum(F a, F b) { return (F)_mm512_max_ps((__m512)a, (__m512)b); }
QM_INLINE I widen(const uint8_t* p) { return (I)_mm512_cvtepu8_epi32(read<__m128i>(p)); }
QM_INLINE I widen(const int8_t* p) { return (I)_mm512_cvtepi8_epi32(read<__m128i>(p)); }
QM_INLINE U widen(const uint16_t* p) { return (U)_mm512_cvtepu16_epi32(read<__m256i>(p)); }
QM_INLINE F load(const Half* p) { return (F)_mm512_cvtph_ps(read<__m256i>(p)); }
QM_INLINE void store(Half* p, F x) { write(p, _mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT)); }
QM_INLINE void narrow(int8_t* p, I x) { write(p, _mm512_cvtsepi32_epi8((__m512i)x)); }

QM_INLINE U spread(const uint8_t* table) { return (U)_mm512_broadcast_i32x4(read<__m128i>(table)); }
QM_INLINE U pick(U entries, U codes) { return (U)_mm512_shuffle_epi8((__m512i)entries, (__m512i)codes); }
QM_INLINE U look_up(const uint8_t* table, U codes) { return pick(spread(table), codes); }

constexpr int packed_vectors(int) { return 4; }
constexpr int kPackedTokens = 4;
constexpr int fetch_lead(int tokens) { return tokens == 1 ? 1024 : 2048; }
constexpr int float_vectors(int) { return 4; }

}  // namespace
}  // namespace qm
