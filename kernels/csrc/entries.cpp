// Entries, each of which stands for a group of neighbouring positions: how they are pooled, stored and chosen.
//
// An entry is written by its group's last token, into that token's page. So it depends on no later page, and the prefix
// cache shares it like a key. A guess that was wrong may leave one behind, which is written again before it is seen.
#include <cmath>
#include <numeric>

#include "program.h"

namespace qm {
namespace {

constexpr int kScoredEntries = 64;  // This many entries are scored at a time.

// A softmax-weighted mean for each column, which is taken one token at a time. All zeros stand for no token.
struct RunningMean {
  static constexpr int kRows = 3;  // They are the largest gates, the sums of the weights, and the weighted sums.

  float* rows;
  int size;

  void add(const float* values, const float* gates, const float* bias) const {
    for (int column = 0; column < size; column++) {
      float& largest = rows[column];
      float& total = rows[size + column];
      float& sum = rows[2 * size + column];
      const float gate = gates[column] + bias[column];
      if (total == 0 || gate > largest) {
        const float kept = total == 0 ? 0 : std::exp(largest - gate);
        largest = gate;
        total = total * kept + 1;
        sum = sum * kept + values[column];
      } else {
        const float weight = std::exp(gate - largest);
        total += weight;
        sum += weight * values[column];
      }
    }
  }

  void write(float* out) const { std::transform(rows + 2 * size, rows + 3 * size, rows + size, out, std::divides()); }
};

}  // namespace

int Program::entry_cache(int period, int size, int group, int slab) {
  require(outputs_.empty(), "the program is finished");
  require(period >= 1 && period <= kMaxExtent && size >= 1 && size <= kMaxExtent, "a cache's shape is out of range");
  require(batch_limits_.state_slots, "entries cannot follow a tree, so they need a program with a recurrent state");
  EntryCache cache = entry_slabs_.try_emplace(slab, EntryCache{period, size, group, nullptr}).first->second;
  require(cache.period == period && cache.size == size, "the caches of one slab have different shapes");
  if (!cache.pages) {
    const size_t page_bytes = sizeof(float) * cache.page_entries() * size;
    uint8_t* data = memory_.emplace_back(page_bytes * limits_.pages).data();
    pages_.add_region(data, page_bytes);
    entry_slabs_[slab].pages = cache.pages = reinterpret_cast<float*>(data);
  }
  cache.group = group;
  batch_limits_.windows[group] = kMaxExtent;
  entry_caches_.push_back(cache);
  return int(entry_caches_.size()) - 1;
}

Program::EntryCache Program::entries_of(int handle) const {
  require(handle >= 0 && size_t(handle) < entry_caches_.size(), "no such cache");
  return entry_caches_[handle];
}

void Program::store_entries(Id id, int handle) {
  const EntryCache cache = entries_of(handle);
  const Value& x = read(id);
  require(x.rows == &every_ && x.width == cache.size, "the entries do not fit the cache");
  record([this, &x, cache] {
    for (const Run& run : batch_->runs)
      for (int row = run.row; row < run.row + run.tokens; row++)
        if (const int position = batch_->positions[row]; (position + 1) % cache.period == 0) {
          const PageTable& table = batch_->tables.at(cache.group)[run.segment];
          std::copy_n(x.row(row), x.width, cache.entry(table, position / cache.period));
        }
  });
}

Program::Id Program::pool_groups(Id values_id, Id gates_id, std::vector<float> bias, int period, int handle) {
  const StateCache state = state_of(handle);
  const Value& values = read(values_id);
  const Value& gates = read(gates_id);
  const int size = state.columns;
  const bool overlaps = values.width == 2 * size;
  require(values.rows == &every_ && gates.rows == &every_ && gates.width == values.width &&
              (overlaps || values.width == size) && state.rows == RunningMean::kRows * (1 + overlaps),
          "the values of a pool do not fit its gates or its state");
  require(period >= 1 && bias.size() == size_t(period) * values.width, "a pool's bias does not fit its input");
  const Value& out = create(size, &every_);
  return record([=, this, &values, &gates, &out, bias = std::move(bias)] {
    advance_states(state, [&](int row, float* kept) {
      const int floats = RunningMean::kRows * size;
      const RunningMean current{kept, size};
      const RunningMean next{kept + floats, size};
      const int place = batch_->positions[row] % period;
      if (place == 0) {
        if (overlaps)
          std::copy_n(next.rows, floats, current.rows);
        std::fill_n(overlaps ? next.rows : current.rows, floats, 0.0f);
      }
      const float* place_bias = bias.data() + size_t(place) * values.width;
      if (overlaps)
        next.add(values.row(row), gates.row(row), place_bias);
      const int first = values.width - size;
      current.add(values.row(row) + first, gates.row(row) + first, place_bias + first);
      current.write(out.row(row));
    });
  });
}

// A thread's scratch holds each entry's score, then as many indexes, and then the products of some entries.
Program::Id Program::choose_entries(Id queries_id, Id weights_id, int handle, int count) {
  const EntryCache cache = entries_of(handle);
  const Value& queries = read(queries_id);
  const Value& weights = read(weights_id);
  const int heads = weights.width;
  require(queries.rows == &every_ && weights.rows == &every_ && size_t(heads) * cache.size == size_t(queries.width),
          "the queries do not fit the entries");
  const size_t most_entries = size_t(limits_.pages) * cache.page_entries();
  need_scratch(2 * most_entries + size_t(kScoredEntries) * heads);
  const Value& out = create(count, &every_);

  const auto score = [=, this, &queries, &weights](int row, const PageTable& table, int visible, int thread) {
    for (int first = 0; first < visible; first += kScoredEntries) {
      const int some = std::min(kScoredEntries, visible - first);
      const float* entries[kScoredEntries];
      float* products[kScoredEntries];
      for (int i = 0; i < some; i++) {
        entries[i] = cache.entry(table, first + i);
        products[i] = scratch(thread) + 2 * most_entries + size_t(i) * heads;
      }
      kernels_.reduce(queries.row(row), heads, cache.size, entries, some, products);
      for (int i = 0; i < some; i++) {
        std::transform(products[i], products[i] + heads, products[i], [](float x) { return std::max(x, 0.0f); });
        const float total = kernels_.dot(products[i], weights.row(row), heads);
        // A NaN would leave the scores without an order.
        scratch(thread)[first + i] = std::isnan(total) ? 0 : total;
      }
    }
  };
  return record([=, this, &out] {
    pool_.run(rows(out), [&](int row, int thread) {
      const Run& run = *std::prev(std::ranges::upper_bound(batch_->runs, row, {}, &Run::row));
      const int visible = cache.visible(batch_->positions[row]);
      const float* scores = scratch(thread);
      // Floats hold these indexes exactly.
      float* indexes = scratch(thread) + most_entries;
      std::iota(indexes, indexes + visible, 0.0f);
      if (visible > count) {
        score(row, batch_->tables.at(cache.group)[run.segment], visible, thread);
        std::nth_element(indexes, indexes + count, indexes + visible, [scores](float a, float b) {
          return scores[int(a)] != scores[int(b)] ? scores[int(a)] > scores[int(b)] : a < b;
        });
        std::sort(indexes, indexes + count);
      }
      std::fill(std::copy_n(indexes, std::min(visible, count), out.row(row)), out.row(row) + count, -1.0f);
    });
  });
}

}  // namespace qm
