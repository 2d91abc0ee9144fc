// `Dot` for an instruction set that sums four byte products into 32 bits. It supplies `add_quad`, `kSignedCodes`
// and `kReusedShape`.
#pragma once

namespace qm {
namespace {

constexpr int32_t centring_term(int first, int second) { return -(first + second); }

constexpr int reused_bits(int bits) { return bits < 8 ? 7 : 8; }

template <int Bits, bool Centred, bool Reused>
struct Dot {
  using Codes = U;
  static constexpr bool kFlips = kSignedCodes && Bits == 8;
  static constexpr int kCentre = Centred || kFlips ? 1 << (Bits - 1) : 0;
  static constexpr int kChain = 8;
  static constexpr bool kBiased = false;
  static constexpr Shape kShape = kReusedShape;

  static QM_INLINE U prepare(U codes) { return kFlips ? codes ^ 0x80808080 : codes; }
  static QM_INLINE I start(int32_t sum) { return (I{} + sum) * (kFlips ? 0 : kCentre); }
  static QM_INLINE I first(I start, U codes, I x) { return add_quad(start, codes, x); }
  static QM_INLINE I next(I sum, U codes, I x) { return add_quad(sum, codes, x); }
  static QM_INLINE I finish(I sum) { return sum; }
};

}  // namespace
}  // namespace qm
