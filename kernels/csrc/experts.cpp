// The ops that send each token to its experts and back. In between, an expert is ordinary ops on fewer rows.
#include <cmath>

#include "program.h"

namespace qm {

Program::Id Program::route(Id id, int active, bool renormalize) {
  const Value& logits = read(id);
  require(active >= 1 && active <= logits.width, "the number of active experts is out of range");
  const Value& out = create(logits.width, logits.rows);
  return record_rowwise(out, [&logits, &out, active, renormalize](int row) {
    const float* scores = logits.row(row);
    float* weights = out.row(row);
    const int count = out.width;
    const float top = *std::max_element(scores, scores + count);
    float all = 0, chosen = 0;
    for (int i = 0; i < count; i++) all += std::exp(scores[i] - top);
    std::fill_n(weights, count, -1.0f);  // not chosen
    for (int turn = 0; turn < active; turn++) {
      int best = -1;
      for (int i = 0; i < count; i++)
        if (weights[i] < 0 && (best < 0 || scores[i] > scores[best])) best = i;
      chosen += weights[best] = std::exp(scores[best] - top) / all;  // a NaN anywhere reaches every chosen weight
    }
    for (int i = 0; i < count; i++) weights[i] = weights[i] < 0 ? 0 : renormalize ? weights[i] / chosen : weights[i];
  });
}

Program::Id Program::gather(Id id, Id weights_id, int expert) {
  const Value &x = read(id), &weights = read(weights_id);
  require(x.rows == weights.rows && expert >= 0 && expert < weights.width, "the weights do not fit the expert or rows");
  Rows& own = gathered_.emplace_back(Rows{0, x.rows, {}});
  const Value& out = create(x.width, &own);
  record([&weights, &own, expert] {
    own.sources.clear();
    for (int row = 0; row < rows(weights); row++)
      if (const float weight = weights.row(row)[expert]; weight != 0) own.sources.emplace_back(row, weight);
    own.count = int(own.sources.size());
  });
  read(id);  // by the second op
  return record_rowwise(
      out, [&x, &out, &own](int row) { std::copy_n(x.row(own.sources[row].first), x.width, out.row(row)); });
}

Program::Id Program::zeros_like(Id id) {
  const Value &x = read(id), &out = create(x.width, x.rows);
  return record_rowwise(out, [&out](int row) { std::fill_n(out.row(row), out.width, 0.0f); });
}

void Program::scatter(Id id, Id total_id) {
  const Value &x = read(id), &total = read(total_id);
  require(x.rows->parent == total.rows && x.width == total.width, "the rows were not gathered from these");
  record_rowwise(x, [&x, &total](int row) {
    const auto [source, weight] = x.rows->sources[row];
    const float* from = x.row(row);
    float* to = total.row(source);
    for (int i = 0, width = x.width; i < width; i++) to[i] += weight * from[i];
  });
}

}  // namespace qm
