// Where a position's key and value lie in a page of the KV cache, and how they are rounded on their way there.
//
// Both are tiles of 16 lanes, as dense weights are, so that attention is two products with no horizontal sums:
//
//     keys     [head_size, 16 positions]
//     values   [ceil(head_size / 16), 16 positions, 16 dimensions]
//
// Instructions multiply int16 in pairs, so there a lane holds two neighbours along the axis that is summed:
//
//     keys     [ceil(head_size / 2), 16 positions, 2 dimensions]
//     values   [ceil(head_size / 16), 8, 16 dimensions, 2 positions]
//
// A page of integers ends in a float for each position, which scales it.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

static_assert(kPage == kTile);

// Queries and keys in int16 are scaled to this length. By the Cauchy-Schwarz inequality, no score can then overflow.
constexpr float kPairLength = 32700;
// Values in int16 have 13 bits. That leaves 19 for the sum of a span's weights, within the 32 of a lane.
constexpr float kLargestPairValue = 4095;

template <class T>
constexpr bool kIsPaired = std::is_same_v<T, int16_t>;

template <class Use>
QM_INLINE void with_cache_type(Type type, Use use) {
  if (type == Type::kInt16)
    return use(int16_t{});
  if (type == Type::kInt8)
    return use(int8_t{});
  with_float_type(type, use);
}

template <class T>
constexpr int key_index(int slot, int dimension) {
  return kIsPaired<T> ? (dimension / 2 * kPage + slot) * 2 + dimension % 2 : dimension * kPage + slot;
}

template <class T>
constexpr int value_index(int slot, int dimension) {
  const int lane = dimension % kTile;
  const int within_tile = kIsPaired<T> ? (slot / 2 * kTile + lane) * 2 + slot % 2 : slot * kTile + lane;
  return dimension / kTile * kPage * kTile + within_tile;
}

template <class T>
QM_INLINE T* keys_of(const HeadCache& cache, int page) {
  return reinterpret_cast<T*>(cache.keys + page * cache.key_page_bytes);
}

template <class T>
QM_INLINE T* values_of(const HeadCache& cache, int page) {
  return reinterpret_cast<T*>(cache.values + page * cache.value_page_bytes);
}

QM_INLINE float* key_scales_of(const HeadCache& cache, int page) { return keys_of<float>(cache, page + 1) - kPage; }
QM_INLINE float* value_scales_of(const HeadCache& cache, int page) { return values_of<float>(cache, page + 1) - kPage; }

// A head's integers are its floats times `factor`, and `scale` takes them back.
struct HeadScale {
  float factor = 1;
  float scale = 1;
};

QM_INLINE HeadScale scale_to(float size, float limit) { return {size > 1e-30f ? limit / size : 0, size / limit}; }

QM_INLINE float largest_magnitude(const float* head, int size) {
  I top = {};  // Compared as integers, a NaN is the largest, so it reaches the scale.
  for_each_vector(size, [&](auto at) QM_LAMBDA { top = larger(top, (I)at.load(head) & 0x7fffffff); });
  const int32_t top_bits = fold(top, larger);
  return read<float>(&top_bits);
}

QM_INLINE float length_of(const float* head, int size) {
  F squares = {};
  for_each_vector(size, [&](auto at) QM_LAMBDA { squares = fma(at.load(head), at.load(head), squares); });
  const float sum = fold(squares, plus);
  // Squares this small have lost precision, and the length might come out too short.
  return sum < 1e-30f ? 1e-15f : __builtin_sqrtf(sum);
}

void store_kv(const HeadCache& cache, int page, int slot, const float* key, const float* value) {
  with_cache_type(cache.type, [&]<class T>(T) {
    const int size = cache.head_size;
    HeadScale key_scale;
    HeadScale value_scale;
    if constexpr (std::is_integral_v<T>) {
      key_scale =
          kIsPaired<T> ? scale_to(length_of(key, size), kPairLength) : scale_to(largest_magnitude(key, size), 127);
      value_scale = scale_to(largest_magnitude(value, size), kIsPaired<T> ? kLargestPairValue : 127);
      key_scales_of(cache, page)[slot] = key_scale.scale;
      value_scales_of(cache, page)[slot] = value_scale.scale;
    }
    T* keys = keys_of<T>(cache, page);
    T* values = values_of<T>(cache, page);
    for_each_vector(size, [&](auto at) QM_LAMBDA {
      T converted[kLanes];
      store(converted, at.load(key) * key_scale.factor);
      constexpr int kTogether = kIsPaired<T> ? 2 : 1;
      for (int i = 0; i < at.count; i += kTogether)
        std::memcpy(keys + key_index<T>(slot, at.at) + i * kPage, converted + i, kTogether * sizeof(T));

      // The other half of a pair belongs to another position, which another thread may be storing.
      store(converted, at.load(value) * value_scale.factor);
      QM_UNROLL for (int i = 0; i < kLanes; i++) values[value_index<T>(slot, at.at) + i * kTogether] = converted[i];
    });
  });
}

void copy_kv(const HeadCache& from, int from_page, int from_slot, const HeadCache& to, int to_page, int to_slot) {
  with_cache_type(from.type, [&]<class T>(T) {
    constexpr int kTogether = kIsPaired<T> ? 2 : 1;
    const T* from_keys = keys_of<T>(from, from_page) + key_index<T>(from_slot, 0);
    T* to_keys = keys_of<T>(to, to_page) + key_index<T>(to_slot, 0);
    for (int i = 0; i < from.head_size; i += kTogether)
      std::memcpy(to_keys + i * kPage, from_keys + i * kPage, kTogether * sizeof(T));
    for (int first = 0; first < from.head_size; first += kTile) {
      const T* from_values = values_of<T>(from, from_page) + value_index<T>(from_slot, first);
      T* to_values = values_of<T>(to, to_page) + value_index<T>(to_slot, first);
      QM_UNROLL for (int i = 0; i < kTile; i++) to_values[i * kTogether] = from_values[i * kTogether];
    }
    if constexpr (std::is_integral_v<T>) {
      key_scales_of(to, to_page)[to_slot] = key_scales_of(from, from_page)[from_slot];
      value_scales_of(to, to_page)[to_slot] = value_scales_of(from, from_page)[from_slot];
    }
  });
}

}  // namespace
}  // namespace qm
