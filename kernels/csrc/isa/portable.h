// Plain C++ on four lanes, for any processor. It also defines what every other instruction set must provide.
#pragma once

#define QM_LANES 4
#include "isa/types.h"

namespace qm {
namespace {

// a * b + c, fused where that is fast.
QM_INLINE F fma(F a, F b, F c) { return a * b + c; }

// a > b ? a : b, which GCC does not always make one instruction of.
QM_INLINE F maximum(F a, F b) { return a > b ? a : b; }

// One narrow integer into each lane, and back.
QM_INLINE I widen(const uint8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
QM_INLINE I widen(const int8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
QM_INLINE U widen(const uint16_t* p) { return U{p[0], p[1], p[2], p[3]}; }
QM_INLINE void narrow(int8_t* p, I x) {
  for (int i = 0; i < kLanes; i++)
    p[i] = int8_t(x[i]);
}

QM_INLINE F load(const Half* p) {
  const U bits = widen(&p->bits);
  const U magnitude = bits & 0x7fff;
  const U normal = (magnitude << 13) + (112 << 23);
  const U subnormal = (U)(__builtin_convertvector((I)magnitude, F) * 0x1p-24f);
  return (F)((magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000) | (bits >> 15 << 31));
}

// Rounds to nearest, ties to even.
QM_INLINE void store(Half* p, F x) {
  const U magnitude = (U)x & 0x7fffffff;
  const U subnormal = (U)((F)magnitude + 0.5f) - 0x3f000000;  // the last place of 0.5 is float16's smallest step
  const U normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U beyond = magnitude > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  const U bits = (magnitude < (113 << 23) ? subnormal : magnitude < (143 << 23) ? normal : beyond) | ((U)x >> 31 << 15);
  for (int i = 0; i < kLanes; i++)
    p[i].bits = uint16_t(bits[i]);
}

// Replaces each byte, which is below 16, by its entry in the table.
QM_INLINE U look_up(const uint8_t* table, U codes) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(U))));
  auto bytes = (Bytes)codes;
  for (size_t i = 0; i < sizeof(U); i++)
    bytes[i] = table[bytes[i]];
  return (U)bytes;
}

// Each lane of `a` and `b` holds two int16. Their two products are added to the lane's sum.
QM_INLINE I add_pair(I sum, I a, I b) {
  const auto low = [](I pairs) { return (I)((U)pairs << 16) >> 16; };
  return (I)((U)sum + (U)(low(a) * low(b)) + (U)((a >> 16) * (b >> 16)));
}

// Its argument, which the compiler may be told to compute here and now.
QM_INLINE I pinned(I x) { return x; }

// What `Dot::start` needs of some activations, from the sums of the first and of the second pairs of their quads.
constexpr int32_t centring_term(int first, int second) { return -(first + second); }

// In each lane, the exact sum of products of four codes below 2^Bits, less kCentre, and four activations within ±127.
// A sum is `first`, then `next` until it has kChain terms, then `finish`. Codes go through `prepare` once,
// or with a table through `translate`, if there is one.
//
// If `Centred`, kCentre must be 2^(Bits - 1). A `Reused` one is for codes that many tokens read. It may be `kBiased`:
// off by what it gives for activations of zero.
template <int Bits, bool Centred, bool Reused>
struct Dot {
  using Codes = U;
  static constexpr int kCentre = Centred || Bits == 8 ? 1 << (Bits - 1) : 0;  // so that two products fit 16 bits
  static constexpr int kChain = 8;
  static constexpr bool kBiased = false;
  static constexpr Shape kShape = {2, 2};  // if Reused

  static QM_INLINE U prepare(U codes) { return Bits == 8 ? codes ^ 0x80808080 : codes; }
  static QM_INLINE I start(int32_t sum) { return I{} + (Bits < 8 ? sum * kCentre : 0); }
  static QM_INLINE I first(I start, U codes, I x) { return next(start, codes, x); }
  static QM_INLINE I next(I sum, U codes, I x) {
    using Words = int16_t __attribute__((vector_size(sizeof(U))));
    const auto low = [](auto v) { return (Words)((U)v << 8) >> 8; };
    const auto pair = (U)(low(codes) * low(x) + ((Words)codes >> 8) * ((Words)x >> 8));
    return sum + ((I)(pair << 16) >> 16) + ((I)pair >> 16);
  }
  static QM_INLINE I finish(I sum) { return sum; }
};

// The width as which reused codes are multiplied. Where a wider `Dot` is as fast, fewer kernels need compiling.
constexpr int reused_bits(int bits) { return bits < 8 ? 7 : 8; }

// For one or two passes of up to kPackedTokens, codes are unpacked in registers, this many vectors of rows at a time.
constexpr int packed_vectors(int /*tokens*/) { return 2; }
constexpr int kPackedTokens = 1;

// How many bytes ahead a single pass prefetches each tile.
constexpr int fetch_lead(int /*tokens*/) { return 512; }

// Vectors of rows that the float kernels take at a time, for up to kMaxQueries tokens.
constexpr int float_vectors(int tokens) { return tokens <= 2 ? 4 : 2; }

}  // namespace
}  // namespace qm
