// For tests on an AVX2 machine: the AVX-512 intrinsics, from SIMDe.
#pragma once

#include <immintrin.h>

#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/abs.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sub.h>

// SIMDe lacks these conversions. Each is its 256-bit namesake on both halves.
template <class To, class Part, class From, class Convert>
static inline To by_halves(From from, Convert convert) {
  Part parts[2] = {};
  for (int i = 0; i < 2; i++)
    std::memcpy(&parts[i], reinterpret_cast<char*>(&from) + i * sizeof from / 2, sizeof from / 2);
  const decltype(convert(parts[0])) converted[2] = {convert(parts[0]), convert(parts[1])};
  To to;
  std::memcpy(&to, converted, sizeof to);
  return to;
}

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtps_ph
#define _mm512_cvtepu8_epi32(x) by_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu8_epi32(half); })
#define _mm512_cvtepi8_epi32(x) by_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepi8_epi32(half); })
#define _mm512_cvtepu16_epi32(x) \
  by_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu16_epi32(half); })
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, mode) by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })
