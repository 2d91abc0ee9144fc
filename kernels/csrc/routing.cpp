// Chooses each token's experts.
#include <cmath>

#include "program.h"

namespace qm {
namespace {

// Finds the best of the merits that come after `last`, or of all if that is -1. Among equals, the lower index wins.
int next_best(const float* merits, int count, int last) {
  int best = -1;
  for (int i = 0; i < count; i++) {
    const bool is_later = last < 0 || merits[i] < merits[last] || (merits[i] == merits[last] && i > last);
    if (is_later && (best < 0 || merits[i] > merits[best]))
      best = i;
  }
  return best;
}

// Puts the experts outside the best groups out of reach. `totals` has room for a float for each group.
void keep_best_groups(const Routing& routing, float* merits, int count, float* totals) {
  const int size = count / routing.groups;
  for (int group = 0; group < routing.groups; group++) {
    const float* members = merits + group * size;
    const int best = next_best(members, size, -1);
    totals[group] = members[best] + members[next_best(members, size, best)];
  }
  for (int place = 0, group = -1; place < routing.groups; place++) {
    group = next_best(totals, routing.groups, group);
    if (place >= routing.active_groups)
      std::fill_n(merits + group * size, size, -INFINITY);
  }
}

// Writes one token's experts, the best first, and their weights. `scratch` has room for three floats for each expert.
void route_row(const Routing& routing, int token, const float* logits, int count, float* scratch, float* chosen,
               float* weights) {
  float* scores = scratch;
  float* merits = scratch + count;
  const float top = *std::max_element(logits, logits + count);
  float all = 0;
  float kept = 0;
  for (int i = 0; i < count; i++) {
    if (routing.is_scored)
      scores[i] = logits[i];
    else
      scores[i] = routing.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - top);
    all += scores[i];
    merits[i] = routing.bias.empty() && routing.groups == 1 ? logits[i] : scores[i];
    if (!routing.bias.empty())
      merits[i] += routing.bias[i];
  }
  const bool has_order = !std::isnan(all);  // A NaN anywhere reaches every weight.
  if (has_order && routing.groups > 1)
    keep_best_groups(routing, merits, count, scratch + 2 * count);
  for (int slot = 0, expert = -1; slot < routing.active; slot++) {
    if (routing.by_token.empty())
      expert = has_order ? next_best(merits, count, expert) : slot;
    else
      expert = int(routing.by_token[size_t(token) * routing.active + slot]);
    chosen[slot] = float(expert);
    kept += weights[slot] = (routing.sigmoid || routing.is_scored) && has_order ? scores[expert] : scores[expert] / all;
  }
  for (int slot = 0; slot < routing.active; slot++) {
    if (routing.renormalize)
      weights[slot] /= kept + routing.epsilon;
    if (!routing.scales.empty())
      weights[slot] *= routing.scales[int(chosen[slot])];
  }
}

}  // namespace

std::pair<Program::Id, Program::Id> Program::route(Id id, Routing routing) {
  const Value& logits = read(id);
  const int count = logits.width;
  const int groups = routing.groups;
  require(groups == 1 || (groups > 1 && count % groups == 0 && count / groups >= 2),
          "the groups do not fit the experts");
  require(routing.active_groups >= 1 && routing.active_groups <= groups && routing.active >= 1 &&
              routing.active <= count / groups * routing.active_groups,
          "the number of active experts is out of range");
  require(routing.sigmoid || routing.is_scored || (groups == 1 && routing.bias.empty()),
          "only sigmoid scores have groups or a bias");
  require(std::ranges::all_of(routing.by_token, [count](float expert) { return expert >= 0 && expert < float(count); }),
          "a token's expert is out of range");
  if (const size_t tokens = routing.by_token.size() / routing.active; !routing.by_token.empty())
    batch_limits_.vocabulary = int(std::min<size_t>(batch_limits_.vocabulary, tokens));
  for (const auto* by_expert : {&routing.bias, &routing.scales})
    require(by_expert->empty() || by_expert->size() == size_t(count),
            "a routing's bias or scales do not fit the experts");
  require(std::ranges::all_of(routing.bias, [](float x) { return std::abs(x) < 1e30f; }),
          "a routing's bias is not finite");
  need_scratch(3 * size_t(count));
  const Value& chosen = create(routing.active, logits.rows);
  const Value& weights = create(routing.active, logits.rows);
  const Id last = record([=, this, &logits, &chosen, &weights, routing = std::move(routing)] {
    for_rows(rows(logits), std::min(count, 4096) * std::min(routing.active, 4096), [&](int row, int thread) {
      const int token = batch_->tokens[logits.rows == &selected_ ? batch_->selected[row] : row];
      route_row(routing, token, logits.row(row), count, scratch(thread), chosen.row(row), weights.row(row));
    });
  });
  return {last - 1, last};
}

}  // namespace qm
