// Causal attention over a paged cache.
//
// A query always reads the stored keys and values, its own included. Positions that it may not see get a weight of
// exactly zero, so its result does not depend on which other queries share the pass. Positions are taken in spans
// that begin at fixed places and are merged in order, so neither does it depend on which threads took them.
#pragma once

#include "math/float_product.h"

namespace qm {
namespace {

static_assert(kPage == kTile);

template <class Use>
QM_INLINE void with_cache_type(Type type, Use use) {
  type == Type::kInt8 ? use(int8_t{}) : with_float_type(type, use);
}

QM_INLINE float* scales_of(uint8_t* pages, size_t page_bytes, int page) {
  return reinterpret_cast<float*>(pages + (page + 1) * page_bytes) - kPage;
}

// Writes the scale that fits a head into int8, and returns what to multiply the head by.
float choose_scale(const float* head, int size, float& scale) {
  I top = {};  // compared as integers, a NaN is the largest
  for_each_vector(size, [&](auto at) QM_LAMBDA { top = larger(top, (I)at.load(head) & 0x7fffffff); });
  const int32_t top_bits = fold(top, larger);
  const float largest = read<float>(&top_bits);
  scale = largest / 127;
  return largest > 1e-30f ? 127 / largest : 0;
}

void store_kv(const HeadCache& cache, int page, int slot, const float* key, const float* value) {
  with_cache_type(cache.type, [&]<class T>(T) {
    float key_factor = 1;
    float value_factor = 1;
    if constexpr (sizeof(T) == 1) {
      key_factor = choose_scale(key, cache.head_size, scales_of(cache.keys, cache.key_page_bytes, page)[slot]);
      value_factor = choose_scale(value, cache.head_size, scales_of(cache.values, cache.value_page_bytes, page)[slot]);
    }
    T* keys = reinterpret_cast<T*>(cache.keys + page * cache.key_page_bytes) + slot;
    T* values = reinterpret_cast<T*>(cache.values + page * cache.value_page_bytes) + slot * kTile;
    for_each_vector(cache.head_size, [&](auto at) QM_LAMBDA {
      T converted[kLanes];
      store(converted, at.load(key) * key_factor);
      for (int i = 0; i < at.count; i++)
        keys[(at.at + i) * kPage] = converted[i];
      store(values + vector_offset(at.at / kLanes, kPage * kTile, 1), at.load(value) * value_factor);
    });
  });
}

// M queries, and the positions [begin, end) of a span that any of them sees. `begin` is the start of a page.
template <int M>
struct Pass {
  const float* in[M];
  float* scores[M];
  const int32_t* pages;
  int begin, end;
  bool cold;  // the cache has yet to be read from memory
};

template <int M>
void apply_scales(const Pass<M>& pass, uint8_t* pages, size_t page_bytes) {
  for (int at = pass.begin; at < pass.end; at += kLanes) {
    const F scale = load(scales_of(pages, page_bytes, pass.pages[at / kPage]) + at % kPage);
    QM_UNROLL for (float* scores : pass.scores) store(scores + at, load(scores + at) * scale);
  }
}

template <class T, int M>
void score_keys(const HeadCache& cache, const Pass<M>& pass) {
  constexpr int R = float_vectors(M);
  const int last = ceil_div(pass.end, kLanes) - 1;
  for (int v = pass.begin / kLanes; v <= last; v += R) {
    const T *keys[R], *next[R];
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int at = least(v + r, last);
      keys[r] = reinterpret_cast<const T*>(cache.keys + pass.pages[at / kTileVectors] * cache.key_page_bytes) +
                at % kTileVectors * kLanes;
      next[r] = reinterpret_cast<const T*>(cache.keys +
                                           pass.pages[least(at + R, last) / kTileVectors] * cache.key_page_bytes);
    }
    F sums[R][M] = {};
    pass.cold ? accumulate_floats<true>(sums, keys, pass.in, cache.head_size, next)
              : accumulate_floats(sums, keys, pass.in, cache.head_size);
    QM_UNROLL for (int r = 0; r < R; r++) QM_UNROLL for (int m = 0; m < M; m++)
        store(pass.scores[m] + least(v + r, last) * kLanes, sums[r][m]);
  }
}

// Turns scores[begin, end) into weights that are zero outside [first, last]. Writes the largest score, and their sum.
void softmax(float* scores, int begin, int end, int first, int last, float scale, float cap, float* summary) {
  I lane;
  for (int i = 0; i < kLanes; i++)
    lane[i] = i;
  const F hidden = splat(-__builtin_inff());
  F top = hidden;
  F total = {};
  for (int at = begin; at < end; at += kLanes) {
    F score = load(scores + at) * scale;
    if (cap)
      score = soft_cap(score, cap);
    if (at < first || at + kLanes > last)
      score = (lane + at >= first) & (lane + at <= last) ? score : hidden;
    top = larger(top, score);
    store(scores + at, score);
  }
  const float largest = fold(top, larger);
  for (int at = begin; at < end; at += kLanes) {
    const F weight = exp(load(scores + at) - largest);
    total += weight;
    store(scores + at, weight);
  }
  summary[0] = largest;
  summary[1] = fold(total, plus);
}

template <class T, int M>
void mix_values(const HeadCache& cache, const Pass<M>& pass, float* const (&out)[M]) {
  constexpr int R = float_vectors(M);
  const int last = ceil_div(cache.head_size, kLanes) - 1;
  for (int v = 0; v <= last; v += R) {
    F sums[R][M] = {};
    for (int at = pass.begin; at < pass.end; at += kPage) {
      const T* page = reinterpret_cast<const T*>(cache.values + pass.pages[at / kPage] * cache.value_page_bytes);
      const int later = pass.pages[least(at + 2 * kPage, pass.end - 1) / kPage];
      const T *values[R], *next[R];
      const float* weights[M];
      QM_UNROLL for (int r = 0; r < R; r++) {
        values[r] = page + vector_offset(least(v + r, last), kPage * kTile, 1);
        next[r] = reinterpret_cast<const T*>(cache.values + later * cache.value_page_bytes) + (values[r] - page);
      }
      QM_UNROLL for (int m = 0; m < M; m++) weights[m] = pass.scores[m] + at;
      const int count = least(kPage, pass.end - at);
      pass.cold ? accumulate_floats<true>(sums, values, weights, count, next)
                : accumulate_floats(sums, values, weights, count);
    }
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int at = (v + r) * kLanes;
      QM_UNROLL for (int m = 0; m < M; m++) {
        if (at + kLanes <= cache.head_size)
          store(out[m] + at, sums[r][m]);
        else if (at < cache.head_size)
          Lanes<false>{at, cache.head_size - at}.store(out[m], sums[r][m]);
      }
    }
  }
}

void merge(const float* partial, int head_size, float* into) {
  const float* summary = partial + head_size;
  const float* so_far = into + head_size;
  if (summary[1] == 0)
    return;
  if (so_far[1] == 0)
    return void(std::memcpy(into, partial, partial_floats(head_size) * sizeof(float)));
  const float top = larger(summary[0], so_far[0]);
  const F added = exp(splat(summary[0] - top));
  const F kept = exp(splat(so_far[0] - top));
  for_each_vector(head_size,
                  [&](auto at) QM_LAMBDA { at.store(into, fma(at.load(partial), added, at.load(into) * kept)); });
  into[head_size + 1] = summary[1] * added[0] + so_far[1] * kept[0];
  into[head_size] = top;
}

void finish(const float* partial, int head_size, const float* sink, float* out) {
  const float total = partial[head_size + 1] + (sink ? exp(splat(*sink - partial[head_size]))[0] : 0);
  for_each_vector(head_size, [&](auto at) QM_LAMBDA { at.store(out, at.load(partial) / total); });
}

// Queries are counted head by head within each token. Here, positions count from the span's start.
template <class T, int M>
void attend_some(const HeadCache& cache, const Queries& queries, int from, float* scratch, float* partials) {
  const auto position_of = [&](int m) { return queries.position + (from + m) / queries.heads - queries.begin; };
  const auto last_seen = [&](int m) {
    return least(larger(position_of(m), queries.last_position - queries.begin), queries.end - queries.begin - 1);
  };
  const auto first_seen = [&](int m) { return queries.window ? larger(0, position_of(m) + 1 - queries.window) : 0; };
  if (first_seen(0) > last_seen(M - 1))
    return;
  const int32_t* pages = queries.pages + queries.begin / kPage;
  Pass<M> pass{{}, {}, pages, first_seen(0) / kPage * kPage, last_seen(M - 1) + 1, from == 0};
  const size_t size = partial_floats(cache.head_size);
  float* out[M];
  for (int m = 0; m < M; m++) {
    pass.in[m] =
        queries.in + (from + m) / queries.heads * queries.stride + (from + m) % queries.heads * cache.head_size;
    pass.scores[m] = scratch + m * kAttentionSpan;
    out[m] = scratch + kMaxQueries * kAttentionSpan + m * size;
  }
  score_keys<T>(cache, pass);
  if constexpr (sizeof(T) == 1)
    apply_scales(pass, cache.keys, cache.key_page_bytes);
  for (int m = 0; m < M; m++)
    softmax(pass.scores[m], pass.begin, pass.end, first_seen(m), last_seen(m), queries.scale, queries.cap,
            out[m] + cache.head_size);
  if constexpr (sizeof(T) == 1)
    apply_scales(pass, cache.values, cache.value_page_bytes);
  mix_values<T>(cache, pass, out);
  for (int m = 0; m < M; m++)
    if (first_seen(m) <= last_seen(m))
      merge(out[m], cache.head_size, partials + (from + m) * size);
}

void attend(const HeadCache& cache, const Queries& queries, float* scratch, float* partials) {
  const int count = queries.tokens * queries.heads;
  with_cache_type(cache.type, [&]<class T>(T) {
    for (int from = 0; from < count; from += kMaxQueries)
      with_constant<kMaxQueries>(count - from,
                                 [&](auto m) { attend_some<T, m>(cache, queries, from, scratch, partials); });
  });
}

}  // namespace
}  // namespace qm
