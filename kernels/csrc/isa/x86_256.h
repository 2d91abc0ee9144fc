// What the instruction sets of 256 bits share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define QM_LANES 8
#include "isa/types.h"

namespace qm {
namespace {

QM_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
QM_INLINE F maximum(F a, F b) { return _mm256_max_ps(a, b); }
QM_INLINE I widen(const uint8_t* p) { return (I)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
QM_INLINE I widen(const int8_t* p) { return (I)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
QM_INLINE U widen(const uint16_t* p) { return (U)_mm256_cvtepu16_epi32(read<__m128i>(p)); }
QM_INLINE F load(const Half* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
QM_INLINE void store(Half* p, F x) { write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

QM_INLINE void narrow(int8_t* p, I x) {
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storeu_si64(p, _mm_packs_epi16(words, words));
}

QM_INLINE U spread(const uint8_t* table) { return (U)_mm256_broadcastsi128_si256(read<__m128i>(table)); }
QM_INLINE U pick(U entries, U codes) { return (U)_mm256_shuffle_epi8((__m256i)entries, (__m256i)codes); }
QM_INLINE U look_up(const uint8_t* table, U codes) { return pick(spread(table), codes); }

// Stops the compiler from regrouping a chain of integer sums, which would need more registers than there are.
QM_INLINE I pinned(I x) {
  asm volatile("" : "+x"(x));
  return x;
}

constexpr int packed_vectors(int tokens) { return tokens == 1 ? 8 : tokens == 2 ? 4 : 2; }
constexpr int kPackedTokens = 4;
constexpr int fetch_lead(int tokens) { return tokens <= 2 ? 512 : 1024; }  // on Zen 3, a longer one slows decode
constexpr int float_vectors(int tokens) { return tokens == 1 ? 8 : tokens == 2 ? 4 : 2; }

}  // namespace
}  // namespace qm
