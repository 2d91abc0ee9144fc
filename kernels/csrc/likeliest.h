// Finds the likeliest few tokens in a row of logits, in about the time that it takes to read the row.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "boundary.h"

namespace qm {

struct Likely {
  int token;
  float value;
};

// Gives them in order, each with its softmax of `sharpness` times the logits among themselves. A NaN is passed over.
inline std::vector<Likely> likeliest_tokens(std::span<const float> logits, int count, float sharpness) {
  require(count >= 1 && count <= 64, "the number of likeliest tokens is out of range");
  constexpr size_t kStride = 64;
  std::vector<Likely> best;
  float threshold = -INFINITY;
  for (size_t first = 0; first < logits.size(); first += kStride) {
    const auto some = logits.subspan(first, std::min(kStride, logits.size() - first));
    int above = 0;  // The compiler vectorizes this count, which is nearly always zero.
    for (const float logit : some)
      above += logit > threshold;
    for (size_t i = 0; above && i < some.size(); i++) {
      if (!(some[i] > threshold))
        continue;
      best.insert(std::ranges::upper_bound(best, some[i], std::greater(), &Likely::value), {int(first + i), some[i]});
      if (best.size() > size_t(count))
        best.pop_back();
      if (best.size() == size_t(count))
        threshold = best.back().value;
    }
  }
  if (best.empty() || !std::isfinite(best[0].value))
    return {};

  const float largest = best[0].value;
  float total = 0;
  for (Likely& likely : best) {
    likely.value = std::exp((likely.value - largest) * sharpness);
    total += likely.value;
  }
  for (Likely& likely : best)
    likely.value /= total;
  return best;
}

}  // namespace qm
