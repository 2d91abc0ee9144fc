// Attention over pooled entries. Each token chooses its own, so they are rows of floats that are gathered for it.
#pragma once

#include "math/attention.h"
#include "math/low_rank.h"

namespace qm {
namespace {

// Writes each head's weights to `weights`, which is [head, kEntrySpan], and their summary to its partial result.
void weigh_entries(const EntryQueries& given, const float* gathered, float* weights, float* results) {
  constexpr int kHeads = 8;
  for (int first = 0; first < given.heads; first += kHeads) {
    const int count = least(kHeads, given.heads - first);
    const float* queries[kHeads];
    float* scores[kHeads];
    for (int i = 0; i < count; i++) {
      queries[i] = given.in + size_t(first + i) * given.head_size;
      scores[i] = weights + (first + i) * kEntrySpan;
    }
    reduce(gathered, given.count, given.head_size, queries, count, scores);
  }
  for (int head = 0; head < given.heads; head++) {
    float* scores = weights + head * kEntrySpan;
    for_each_vector(given.count, [&](auto at) QM_LAMBDA { at.store(scores, at.load(scores) * given.scale); });
    const float largest = mask_scores(scores, 0, given.count, 0, given.count - 1, 0);
    float* summary = results + head * partial_floats(given.head_size) + given.head_size;
    summary[0] = largest;
    summary[1] = softmax<float>(scores, 0, given.count, largest, nullptr).total;
  }
}

void attend_entries(const EntryQueries& given, float* scratch, float* partials) {
  const int size = given.head_size;
  const size_t partial = partial_floats(size);
  float* gathered = scratch;                         // [entry, size]
  float* panel = gathered + kEntrySpan * size;       // [tile, entry, 16]
  float* weights = panel + kEntrySpan * kPanel;      // [head, entry]
  float* sums = weights + given.heads * kEntrySpan;  // [head, 64]
  float* results = sums + given.heads * kPanel;      // [head, partial]
  for (int entry = 0; entry < given.count; entry++)
    std::memcpy(gathered + entry * size, given.entries[entry], size * sizeof(float));
  weigh_entries(given, gathered, weights, results);

  for (int first = 0; first < size; first += kPanel) {
    for (int entry = 0; entry < given.count; entry++)
      QM_UNROLL for (int column = 0; column < kPanel; column += kTile) {
        std::memcpy(panel + column * kEntrySpan + entry * kTile, gathered + entry * size + first + column,
                    kTile * sizeof(float));
      }
    std::memset(sums, 0, given.heads * kPanel * sizeof(float));
    accumulate_panel(panel, kEntrySpan * kTile, given.count, weights, kEntrySpan, given.heads, sums);
    for (int head = 0; head < given.heads; head++)
      std::memcpy(results + head * partial + first, sums + head * kPanel, kPanel * sizeof(float));
  }
  for (int head = 0; head < given.heads; head++)
    merge(results + head * partial, size, partials + head * partial);
}

}  // namespace
}  // namespace qm
