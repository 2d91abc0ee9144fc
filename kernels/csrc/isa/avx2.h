// AVX2. portable.h says what each name means.
#pragma once

#include "isa/x86_256.h"

namespace qm {
namespace {

// vpmaddubsw adds two products in 16 bits, so each half of a lane sums one pair of every quad.
constexpr int32_t centring(int first, int second) { return int32_t(uint16_t(-first) | uint32_t(-second) << 16); }

QM_INLINE I pair_sums(U magnitudes, I x) { return (I)_mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)x); }
QM_INLINE I add_words(I a, I b) { return pinned((I)_mm256_add_epi16((__m256i)a, (__m256i)b)); }
QM_INLINE I add_halves(I words) { return (I)_mm256_madd_epi16((__m256i)words, _mm256_set1_epi16(1)); }

// As many results as fit 16 bits are widened together. A centred sum has a bit to spare: it may wrap on the way.
template <int Bits, bool Centred, bool Reused>
struct Dot {
  using Codes = U;
  static constexpr int kCentre = Centred ? 1 << (Bits - 1) : 0;
  static constexpr int kChain = Bits - Centred <= 4 ? 8 : 1 << (7 - Bits + Centred);
  static constexpr bool kBiased = false;
  static constexpr Shape kShape = {2, Bits <= 4 || Centred ? 4 : 3};

  static QM_INLINE U prepare(U codes) { return codes; }
  static QM_INLINE I start(int32_t sums) { return (I)_mm256_slli_epi16(_mm256_set1_epi32(sums), Bits - 1); }
  static QM_INLINE I first(I start, U codes, I x) { return Centred ? next(start, codes, x) : pair_sums(codes, x); }
  static QM_INLINE I next(I sum, U codes, I x) { return add_words(sum, pair_sums(codes, x)); }
  static QM_INLINE I finish(I sum) { return add_halves(sum); }
};

// Codes of 8 bits would saturate, so they are made signed, and their signs are moved to the activations. vpsignb
// competes with the multiplications, so for many tokens an exclusive or does that. It is off by one, which is the bias.
template <bool Centred, bool Reused>
struct Dot<8, Centred, Reused> {
  struct Codes {
    U magnitudes, signs;
    // GCC would copy it in halves of vectors, which the next load then waits for.
    QM_INLINE void operator=(Codes&& other) { magnitudes = other.magnitudes, signs = other.signs; }
    Codes() = default;
    Codes(U magnitudes, U signs) : magnitudes(magnitudes), signs(signs) {}
    Codes(const Codes& other) : magnitudes(other.magnitudes), signs(other.signs) {}
  };
  static constexpr int kCentre = 128, kChain = 8;
  static constexpr bool kBiased = Reused;
  static constexpr Shape kShape = {2, 4};

  static QM_INLINE Codes prepare(U codes) {
    const auto own = (__m256i)(codes ^ 0x80808080);
    return {(U)_mm256_abs_epi8(own), (U)(Reused ? _mm256_cmpgt_epi8(__m256i{}, own) : own)};
  }
  // Preparing the table saves preparing every code.
  static QM_INLINE Codes translate(const uint8_t* table, U codes) {
    const Codes entries = prepare((U)_mm256_broadcastsi128_si256(read<__m128i>(table)));
    const auto pick = [&](U from) { return (U)_mm256_shuffle_epi8((__m256i)from, (__m256i)codes); };
    return {pick(entries.magnitudes), pick(entries.signs)};
  }
  static QM_INLINE I start(int32_t) { return I{}; }
  static QM_INLINE I first(I, Codes codes, I x) {
    const I flipped = Reused ? x ^ (I)codes.signs : (I)_mm256_sign_epi8((__m256i)x, (__m256i)codes.signs);
    return add_halves(pair_sums(codes.magnitudes, flipped));
  }
  static QM_INLINE I next(I sum, Codes codes, I x) { return pinned(sum + first(I{}, codes, x)); }
  static QM_INLINE I finish(I sum) { return sum; }
};

constexpr int reused_bits(int bits) { return bits < 4 ? 4 : bits; }
constexpr int packed_vectors(int tokens) { return tokens == 1 ? 8 : 4; }
constexpr int kPackedTokens = 2;

}  // namespace
}  // namespace qm
