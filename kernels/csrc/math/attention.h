// Causal attention over a paged cache.
//
// A query always reads the stored keys and values, its own included. Positions that it may not see get a weight of
// exactly zero, so its result does not depend on which other queries share the pass. Positions are taken in spans
// that begin at fixed places and are merged in order, so neither does it depend on which threads took them.
//
// With an int16 cache, queries and softmax weights are rounded to int16 too. Both products are then exact sums of
// integers, and an instruction does twice as many multiplications as in float32. Any other cache is widened to float32.
#pragma once

#include "math/float_product.h"
#include "math/kv_layout.h"

namespace qm {
namespace {

// The types of a product over a cache of T: what a lane of the cache holds, what multiplies it, and the sums.
template <class T>
using Stored = std::conditional_t<kIsPaired<T>, Pair, T>;
template <class T>
using Operand = std::conditional_t<kIsPaired<T>, Pair, float>;
template <class T>
using Sum = std::conditional_t<kIsPaired<T>, I, F>;

// The lanes that hold so many neighbours along the axis that is summed.
template <class T>
constexpr int lanes_for(int count) {
  return kIsPaired<T> ? (count + 1) / 2 : count;
}

// One query, and its rows of the scratch.
struct Query {
  const void* operands;  // [head_size], as floats or as pairs
  float* scores;         // [position]. They become the weights, as floats or as pairs.
  float* sums;           // [head_size], and then a summary as in a partial result
  float scale;           // It multiplies the scores.
};

// The positions [begin, end) of some pages. `begin` is the start of a page.
struct Stretch {
  const PagedHead& head;
  int offset;  // The position of the head's first page.
  int begin;
  int end;
  bool is_cold;  // Whether the pages have yet to be read from memory.

  QM_INLINE int page(int position) const { return head.pages[unsigned(position - offset) / kPage]; }
};

template <class T, int M>
void score_keys(const Stretch& stretch, const Query* queries) {
  constexpr int R = float_vectors(M);
  const HeadCache& cache = stretch.head.cache;
  const Operand<T>* operands[M];
  QM_UNROLL for (int m = 0; m < M; m++) operands[m] = static_cast<const Operand<T>*>(queries[m].operands);
  const int last = (stretch.end - 1) / kLanes * kLanes;
  const int depth = lanes_for<T>(cache.head_size);
  for (int first = stretch.begin; first < stretch.end; first += R * kLanes) {
    const Stored<T>* keys[R];
    const Stored<T>* next[R];
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int at = least(first + r * kLanes, last);
      keys[r] = keys_of<Stored<T>>(cache, stretch.page(at)) + at % kPage;
      next[r] = keys_of<Stored<T>>(cache, stretch.page(least(at + R * kLanes, last)));
    }
    Sum<T> sums[R][M] = {};
    if (stretch.is_cold)
      accumulate_columns<true>(sums, keys, operands, depth, next);
    else
      accumulate_columns(sums, keys, operands, depth);
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int at = least(first + r * kLanes, last);
      F scale = {};
      if constexpr (std::is_integral_v<T>)
        scale = load(key_scales_of(cache, stretch.page(at)) + at % kPage);
      QM_UNROLL for (int m = 0; m < M; m++) {
        const F score = __builtin_convertvector(sums[r][m], F);
        store(queries[m].scores + at, (std::is_integral_v<T> ? score * scale : score) * queries[m].scale);
      }
    }
  }
}

// Adds the bias to scores[first, last], for a query at `position`.
void add_distance_bias(const DistanceBias& bias, const float* features, int position, int first, int last,
                       float* scores) {
  const int begin = larger(first, position + 1 - bias.extent);
  const float* table = bias.table + bias.extent - 1 - (position - begin);
  for_each_vector(larger(0, least(last, position) + 1 - begin), [&](auto at) QM_LAMBDA {
    F sum = {};
    for (int i = 0; i < bias.rank; i++)
      sum = fma(at.load(table + size_t(i) * bias.extent), splat(features[i]), sum);
    at.store(scores + begin, at.load(scores + begin) + sum);
  });
}

// Caps scores[begin, end), hides those outside [first, last], and gives the largest.
float mask_scores(float* scores, int begin, int end, int first, int last, float cap) {
  for (int at = begin; cap && at < end; at += kLanes)
    store(scores + at, soft_cap(load(scores + at), cap));

  I lane;
  for (int i = 0; i < kLanes; i++)
    lane[i] = i;
  const F hidden = splat(-__builtin_inff());
  for (int at = begin; at < least(first, end); at += kLanes)
    store(scores + at, lane + at >= first ? load(scores + at) : hidden);
  for (int at = larger(begin, (last + 1) / kLanes * kLanes); at < end; at += kLanes)
    store(scores + at, lane + at <= last ? load(scores + at) : hidden);

  F tops[2] = {hidden, hidden};
  for (int at = begin; at < end; at += 2 * kLanes) {
    tops[0] = maximum(tops[0], load(scores + at));
    tops[1] = maximum(tops[1], load(scores + (at + kLanes < end ? at + kLanes : at)));
  }
  return fold(maximum(tops[0], tops[1]), larger);
}

// Copies the scales of a stretch's values to scales[position].
QM_INLINE void gather_value_scales(const Stretch& stretch, float* scales) {
  for (int at = stretch.begin; at < stretch.end; at += kPage)
    std::memcpy(scales + at, value_scales_of(stretch.head.cache, stretch.page(at)), kPage * sizeof(float));
}

// What a query's weights in a span come to.
struct WeightSummary {
  float largest_score;
  float total;
  float unit = 1;  // It takes sums of weights in int16 back to floats.
};

// Turns masked scores into weights in place. The weights of an integer cache include its values' scales.
template <class T>
WeightSummary softmax(float* scores, int begin, int end, float largest_score, const float* value_scales) {
  F total = {};
  F scaled_total = {};
  F largest_weight = {};
  const auto weigh = [&]<int N>(int at) QM_LAMBDA {
    F exponents[N];
    F weights[N];
    QM_UNROLL for (int i = 0; i < N; i++) exponents[i] = load(scores + at + i * kLanes) - largest_score;
    if constexpr (kIsPaired<T>)
      quick_exp(exponents, weights);
    else
      QM_UNROLL for (int i = 0; i < N; i++) weights[i] = exp(exponents[i]);
    QM_UNROLL for (int i = 0; i < N; i++) {
      total += weights[i];
      if constexpr (std::is_integral_v<T>) {
        // A hidden position's scale is whatever the page held before.
        weights[i] = exponents[i] < kLeastExponent ? F{} : weights[i] * load(value_scales + at + i * kLanes);
        scaled_total += weights[i];
        largest_weight = maximum(largest_weight, weights[i]);
      }
      store(scores + at + i * kLanes, weights[i]);
    }
  };
  constexpr int kTogether = kLanes == 16 ? 4 : 2;
  int next = begin;
  for (; kIsPaired<T> && next + kTogether * kLanes <= end; next += kTogether * kLanes)
    weigh.template operator()<kTogether>(next);
  for (; next < end; next += kLanes)
    weigh.template operator()<1>(next);

  WeightSummary summary{largest_score, fold(total, plus)};
  if constexpr (kIsPaired<T>) {
    // The weights are rounded as finely as the sums allow, though each may round up. A NaN total wins the comparison.
    constexpr float kLargestTotal = 0x1p31f / kLargestPairValue - kAttentionSpan;
    summary.unit = larger(fold(largest_weight, larger) / kPairLength, fold(scaled_total, plus) / kLargestTotal);
    const float factor = summary.unit > 1e-35f ? 1 / summary.unit : 0;
    for (int at = begin; at < end; at += kLanes)
      store(reinterpret_cast<int16_t*>(scores) + at, load(scores + at) * factor);
  }
  return summary;
}

// Adds the weighted values to the queries' sums. Unless it `resumes`, those begin at zero.
template <class T, int M>
void mix_values(const Stretch& stretch, const Query* queries, bool resumes) {
  constexpr int R = float_vectors(M);
  const HeadCache& cache = stretch.head.cache;
  const int last = ceil_div(cache.head_size, kLanes) - 1;
  for (int v = 0; v <= last; v += R) {
    Sum<T> sums[R][M];
    size_t offsets[R];
    QM_UNROLL for (int r = 0; r < R; r++) {
      const int vector = least(v + r, last);
      offsets[r] = vector_offset(vector, lanes_for<T>(kPage) * kTile, 1);
      QM_UNROLL for (int m = 0; m < M; m++) {
        sums[r][m] = resumes ? read<Sum<T>>(queries[m].sums + vector * kLanes) : Sum<T>{};
      }
    }
    for (int at = stretch.begin; at < stretch.end; at += kPage) {
      const Stored<T>* page = values_of<Stored<T>>(cache, stretch.page(at));
      const Stored<T>* values[R];
      QM_UNROLL for (int r = 0; r < R; r++) values[r] = page + offsets[r];
      const Operand<T>* weights[M];
      QM_UNROLL for (int m = 0; m < M; m++) {
        weights[m] = reinterpret_cast<const Operand<T>*>(queries[m].scores) + lanes_for<T>(at);
      }
      const int count = lanes_for<T>(least(kPage, stretch.end - at));
      if (stretch.is_cold) {
        const Stored<T>* later = values_of<Stored<T>>(cache, stretch.page(least(at + 2 * kPage, stretch.end - 1)));
        const Stored<T>* next[R];
        QM_UNROLL for (int r = 0; r < R; r++) next[r] = later + offsets[r];
        accumulate_columns<true>(sums, values, weights, count, next);
      } else if (count == lanes_for<T>(kPage)) {
        // A whole page has a constant count, so its short loop is unrolled.
        accumulate_columns(sums, values, weights, lanes_for<T>(kPage));
      } else {
        accumulate_columns(sums, values, weights, count);
      }
    }
    QM_UNROLL for (int r = 0; r < R; r++) {
      QM_UNROLL for (int m = 0; m < M; m++) write(queries[m].sums + least(v + r, last) * kLanes, sums[r][m]);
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

// Attends with M queries, from the `from`-th on. They are counted head by head within each token. Here, positions
// count from the span's start.
template <class T, int M>
void attend_some(const PagedHead& head, const Queries& given, int from, float* scratch, float* partials) {
  const int head_size = head.cache.head_size;
  int tokens[M];
  int first_seen[M];
  int last_seen[M];
  int begin = kAttentionSpan;
  int end = 0;
  for (int m = 0; m < M; m++) {
    tokens[m] = (from + m) / given.heads;
    const int position = given.positions[tokens[m]] - given.begin;
    first_seen[m] = given.window ? larger(0, position + 1 - given.window) : 0;
    last_seen[m] = least(given.last_seen[tokens[m]], given.end - 1) - given.begin;
    if (first_seen[m] <= last_seen[m]) {
      begin = least(begin, first_seen[m] / kPage * kPage);
      end = larger(end, last_seen[m] + 1);
    }
  }
  if (begin >= end)
    return;

  // All the queries read the same pages up to `fork`. In a tree, each then goes on with the pages of its branch.
  const int fork = given.branches ? given.fork - given.begin : end;
  const Stretch shared{head, head.first_position - given.begin, begin, least(end, fork), from == 0};
  const auto branch_of = [&](int m) {
    const PagedHead& branch = given.branches ? given.branches[tokens[m]] : head;
    return Stretch{branch, branch.first_position - given.begin, larger(begin, fork), last_seen[m] + 1, false};
  };

  Query queries[M];
  for (int m = 0; m < M; m++) {
    const float* in = given.in + tokens[m] * given.stride + (from + m - tokens[m] * given.heads) * head_size;
    float* row = scratch + m * query_scratch_floats(head_size);
    queries[m] = {in, row, row + kAttentionSpan, given.scale};
    if constexpr (kIsPaired<T>) {
      // The sums need this place only once the scores are done.
      int16_t* rounded = reinterpret_cast<int16_t*>(queries[m].sums);
      const HeadScale scale = scale_to(length_of(in, head_size), kPairLength);
      for_each_vector(head_size, [&](auto at) QM_LAMBDA { store(rounded + at.at, at.load(in) * scale.factor); });
      queries[m].operands = rounded;
      queries[m].scale *= scale.scale;
    }
  }

  score_keys<T, M>(shared, queries);
  alignas(kLine) float value_scales[kAttentionSpan];
  if constexpr (std::is_integral_v<T>)
    gather_value_scales(shared, value_scales);
  WeightSummary summaries[M];
  for (int m = 0; m < M; m++) {
    const Stretch branch = branch_of(m);
    if (branch.begin < branch.end) {
      score_keys<T, 1>(branch, queries + m);
      if constexpr (std::is_integral_v<T>)
        gather_value_scales(branch, value_scales);
    }
    if (const DistanceBias& bias = given.bias; bias.rank) {
      const float* features = bias.features + tokens[m] * bias.stride + (from + m) % given.heads * bias.rank;
      const int position = given.positions[tokens[m]] - given.begin;
      add_distance_bias(bias, features, position, first_seen[m], last_seen[m], queries[m].scores);
    }
    const int stop = branch.begin < branch.end ? branch.end : shared.end;
    const float largest = mask_scores(queries[m].scores, begin, stop, first_seen[m], last_seen[m], given.cap);
    summaries[m] = softmax<T>(queries[m].scores, begin, stop, largest, value_scales);
  }

  mix_values<T, M>(shared, queries, false);
  for (int m = 0; m < M; m++) {
    if (first_seen[m] > last_seen[m])
      continue;
    if (const Stretch branch = branch_of(m); branch.begin < branch.end)
      mix_values<T, 1>(branch, queries + m, true);
    float* sums = queries[m].sums;
    if constexpr (kIsPaired<T>)
      for (int at = 0; at < head_size; at += kLanes)
        store(sums + at, to_float(read<I>(sums + at)) * summaries[m].unit);
    sums[head_size] = summaries[m].largest_score;
    sums[head_size + 1] = summaries[m].total;
    merge(sums, head_size, partials + (from + m) * partial_floats(head_size));
  }
}

void attend(const PagedHead& head, const Queries& queries, float* scratch, float* partials) {
  const int count = queries.tokens * queries.heads;
  with_cache_type(head.cache.type, [&]<class T>(T) {
    for (int from = 0; from < count; from += kMaxQueries)
      with_constant<kMaxQueries>(count - from,
                                 [&](auto m) { attend_some<T, m>(head, queries, from, scratch, partials); });
  });
}

}  // namespace
}  // namespace qm
