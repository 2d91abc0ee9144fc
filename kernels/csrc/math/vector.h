// Vector operations that every instruction set gets from its few primitives.
#pragma once

#include <type_traits>

#include QM_ISA_HEADER

namespace qm {
namespace {

constexpr int kTileVectors = kTile / kLanes;
constexpr int kPanelVectors = kPanel / kLanes;

// Added to a float below 2^22, it leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}

QM_INLINE F splat(float x) { return x - F{}; }
QM_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

QM_INLINE F load(const float* p) { return read<F>(p); }
QM_INLINE F load(const BFloat* p) { return (F)(widen(&p->bits) << 16); }
QM_INLINE F load(const uint8_t* p) { return to_float(widen(p)); }
QM_INLINE F load(const int8_t* p) { return to_float(widen(p)); }

// `top` has the code in its highest bits.
QM_INLINE F decode(Minifloat type, U top, int bits) {
  const int shift = 8 - type.exponent_bits;
  const U fields = top >> shift & ((1u << (bits - 1)) - 1) << (32 - bits - shift);
  // Read as if it were normal, a subnormal is halfway between its value and the least normal.
  const F normal = (F)(fields + (U)splat(type.least_normal / 2));
  const F subnormal = fma(normal, splat(2.0f), splat(-type.least_normal));
  return (F)((U)(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
}

// Each lane's entry of a table of 16.
QM_INLINE F look_up_floats(const float* table, U codes) {
#if QM_LANES == 16 && !defined(__clang__)
  return __builtin_shuffle(load(table), codes);
#elif QM_LANES == 8 && !defined(__clang__)
  return __builtin_shuffle(load(table), load(table + 8), codes);
#else
  F values;
  QM_UNROLL for (int i = 0; i < kLanes; i++) values[i] = table[codes[i] & 15];
  return values;
#endif
}

QM_INLINE F load(const E4M3* p) { return decode({4, 0x1p-6f}, (U)widen(&p->bits) << 24, 8); }
QM_INLINE F load(const E8M0* p) { return (F)((U)widen(&p->bits) << 23); }

QM_INLINE void store(float* p, F x) { write(p, x); }
QM_INLINE void store(BFloat* p, F x) {
  const U rounded = x == x ? ((U)x + 0x7fff + ((U)x >> 16 & 1)) >> 16 : U{} + 0x7fc0;
  for (int i = 0; i < kLanes; i++)
    p[i].bits = uint16_t(rounded[i]);
}

QM_INLINE void store(int8_t* p, F x) { narrow(p, (I)((U)(x + kRounder) - (U)splat(kRounder))); }

QM_INLINE void store(int16_t* p, F x) {
  using Words = int16_t __attribute__((vector_size(sizeof(F) / 2)));
  write(p, __builtin_convertvector((I)(x + kRounder), Words));
}

QM_INLINE I load(const Pair* p) { return read<I>(p); }

// Calls `use` with a value of the C++ type.
template <class Use>
QM_INLINE void with_float_type(Type type, Use use) {
  if (type == Type::kFloat16)
    return use(Half{});
  if (type == Type::kBFloat16)
    return use(BFloat{});
  use(float{});
}

template <class Use>
QM_INLINE void with_type(Type type, Use use) {
  if (type == Type::kUint8)
    return use(uint8_t{});
  if (type == Type::kInt8)
    return use(int8_t{});
  if (type == Type::kE4M3)
    return use(E4M3{});
  if (type == Type::kE8M0)
    return use(E8M0{});
  with_float_type(type, use);
}

// Calls `use` with `n`, which is 1 to Max, as a compile-time constant.
template <int Max, class Use>
QM_INLINE void with_constant(int n, Use use) {
  if constexpr (Max > 1)
    if (n < Max)
      return with_constant<Max - 1>(n, use);
  use(std::integral_constant<int, Max>{});
}

// Combines the lanes pairwise, always in the same order.
template <class V, class Combine>
QM_INLINE auto fold(V v, Combine combine) {
  using T = std::remove_reference_t<decltype(v[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return combine(v[0], v[1]);
  } else {
    typedef T Part __attribute__((vector_size(sizeof(V) / 2)));
    return fold(combine(read<Part>(&v), read<Part>(reinterpret_cast<const char*>(&v) + sizeof(Part))), combine);
  }
}

constexpr auto plus = [](auto a, auto b) QM_LAMBDA { return a + b; };
constexpr auto larger = [](auto a, auto b) QM_LAMBDA { return a > b ? a : b; };

// A place in a row of floats: a whole vector, or the row's last few lanes, read with zeros after them.
template <bool Whole>
struct Lanes {
  int at, count;

  QM_INLINE F load(const float* row) const {
    F x = {};
    std::memcpy(&x, row + at, Whole ? sizeof x : count * sizeof(float));
    return x;
  }
  QM_INLINE void store(float* row, F x) const { std::memcpy(row + at, &x, Whole ? sizeof x : count * sizeof(float)); }
};

template <class Visit>
QM_INLINE void for_each_vector(int n, Visit visit) {
  int at = 0;
  for (; at + kLanes <= n; at += kLanes)
    visit(Lanes<true>{at, kLanes});
  if (at < n)
    visit(Lanes<false>{at, n - at});
}

// Below this exponent, exp gives zero.
constexpr float kLeastExponent = -80;

// Within 2 units in the last place. Zero below -80, which keeps slow subnormals out of later products. NaN stays NaN.
QM_INLINE F exp(F x) {
  const F bounded = x > 88.0f ? splat(88.0f) : x;
  const F shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const F n = shifted - kRounder;
  const F r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));  // x - n ln 2, in two parts
  F series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  QM_UNROLL for (float term : kTerms) series = fma(series, r, splat(term));
  return x < kLeastExponent ? F{} : series * (F)(((U)shifted + 127) << 23);
}

// The same for x <= 0, within 4e-6 of the result. That is enough for what is then rounded to 16 bits.
// It works on several vectors in step, since one alone is a long chain that fills the processor's queue.
template <int N>
QM_INLINE void quick_exp(const F (&x)[N], F (&out)[N]) {
  F shifted[N];
  F fraction[N];
  QM_UNROLL for (int i = 0; i < N; i++) shifted[i] = fma(x[i], splat(1.44269504f), splat(kRounder + 127));
  QM_UNROLL for (int i = 0; i < N; i++) fraction[i] = fma(x[i], splat(1.44269504f), kRounder + 127 - shifted[i]);
  QM_UNROLL for (int i = 0; i < N; i++) out[i] = splat(0.00958283833f);
  constexpr float kTerms[] = {0.0559064628f, 0.240240991f, 0.693124189f, 1.0f};
  QM_UNROLL for (float term : kTerms) {
    QM_UNROLL for (int i = 0; i < N; i++) out[i] = fma(out[i], fraction[i], splat(term));
  }
  QM_UNROLL for (int i = 0; i < N; i++) out[i] = x[i] < kLeastExponent ? F{} : out[i] * (F)((U)shifted[i] << 23);
}

QM_INLINE F soft_cap(F x, float cap) { return cap - (2 * cap) / (exp(x * (2 / cap)) + 1.0f); }

// Into the first-level cache, or only the second.
template <int Level = 1>
QM_INLINE void prefetch(const void* p, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kLine)
    __builtin_prefetch(static_cast<const char*>(p) + at, 0, 4 - Level);
}

}  // namespace
}  // namespace qm
