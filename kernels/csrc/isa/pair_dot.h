// `Dot` for an instruction set that sums two byte products into 16 bits. It supplies `pair_sums`, `add_halves`,
// `magnitudes_of`, `with_signs`, `spread`, `pick` and `reused_shape`.
#pragma once

namespace qm {
namespace {

using Words = uint16_t __attribute__((vector_size(sizeof(U))));
using Bytes = int8_t __attribute__((vector_size(sizeof(U))));

// Each half of a lane sums one pair of every quad.
constexpr int32_t centring_term(int first, int second) { return int32_t(uint16_t(-first) | uint32_t(-second) << 16); }

QM_INLINE I add_words(I a, I b) { return pinned((I)((Words)a + (Words)b)); }

// As many results as fit 16 bits are widened together. A centred sum has a bit to spare: it may wrap on the way.
template <int Bits, bool Centred, bool Reused>
struct Dot {
  using Codes = U;
  static constexpr int kCentre = Centred ? 1 << (Bits - 1) : 0;
  static constexpr int kChain = Bits - Centred <= 4 ? 8 : 1 << (7 - Bits + Centred);
  static constexpr bool kBiased = false;
  static constexpr Shape kShape = reused_shape(Bits, Centred);

  static QM_INLINE U prepare(U codes) { return codes; }
  static QM_INLINE I start(int32_t sums) { return (I)((Words)(I{} + sums) << (Bits - 1)); }
  static QM_INLINE I first(I start, U codes, I x) { return Centred ? next(start, codes, x) : pair_sums(codes, x); }
  static QM_INLINE I next(I sum, U codes, I x) { return add_words(sum, pair_sums(codes, x)); }
  static QM_INLINE I finish(I sum) { return add_halves(sum); }
};

// Codes of 8 bits would saturate, so they are made signed, and their signs are moved to the activations. That
// competes with the multiplications, so for many tokens an exclusive or does it. It is off by one, which is the bias.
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
  static constexpr int kCentre = 128;
  static constexpr int kChain = 8;
  static constexpr bool kBiased = Reused;
  static constexpr Shape kShape = reused_shape(8, Centred);

  static QM_INLINE Codes prepare(U codes) {
    const U centred = codes ^ 0x80808080;
    return {magnitudes_of(centred), Reused ? (U)((Bytes)centred < 0) : centred};
  }
  // Preparing the table saves preparing every code.
  static QM_INLINE Codes translate(const uint8_t* table, U codes) {
    const Codes entries = prepare(spread(table));
    return {pick(entries.magnitudes, codes), pick(entries.signs, codes)};
  }
  static QM_INLINE I start(int32_t) { return I{}; }
  static QM_INLINE I first(I, Codes codes, I x) {
    const I flipped = Reused ? x ^ (I)codes.signs : with_signs(x, codes.signs);
    return add_halves(pair_sums(codes.magnitudes, flipped));
  }
  static QM_INLINE I next(I sum, Codes codes, I x) { return pinned(sum + first(I{}, codes, x)); }
  static QM_INLINE I finish(I sum) { return sum; }
};

constexpr int reused_bits(int bits) { return bits < 4 ? 4 : bits; }

}  // namespace
}  // namespace qm
