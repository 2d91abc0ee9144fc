// The states of recurrent layers, and the ops that advance them.
//
// The heads of a scan run in parallel, each with a part of its state in the first-level cache. A token with a
// checkpoint also leaves a copy of the state in that slot, from which its sequence can go on if later tokens are wrong.
#include <cmath>

#include "program.h"

namespace qm {
namespace {

constexpr int kMostTaps = 16;
constexpr int kConvColumns = 512;  // One task convolves this many columns.

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

int Program::state_cache(int rows, int columns) {
  require(outputs_.empty(), "the program is finished");
  require(rows >= 1 && columns >= 1 && rows <= kMaxExtent && columns <= kMaxExtent, "a state's shape is out of range");
  uint8_t* slots = memory_.emplace_back(sizeof(float) * rows * columns * limits_.state_slots).data();
  states_.push_back({rows, columns, reinterpret_cast<float*>(slots)});
  state_slots_.add_region(slots, sizeof(float) * rows * columns);
  batch_limits_.state_slots = limits_.state_slots;
  return int(states_.size()) - 1;
}

Program::StateCache Program::state_of(int handle) const {
  require(handle >= 0 && size_t(handle) < states_.size(), "no such state");
  return states_[handle];
}

float* Program::StateCache::begin(const StateSegment& segment, size_t offset, size_t count) const {
  float* state = slots + segment.slot * slot_floats() + offset;
  if (segment.source < 0)
    std::fill_n(state, count, 0.0f);
  else if (segment.source != segment.slot)
    std::copy_n(slots + segment.source * slot_floats() + offset, count, state);
  return state;
}

void Program::advance_states(const StateCache& cache, const std::function<void(int, float*)>& advance) const {
  pool_.run(batch_->segments, [&](int index, int) {
    const StateSegment& segment = batch_->states[index];
    float* state = cache.begin(segment, 0, cache.slot_floats());
    for (int row = segment.row; row < segment.row + segment.length; row++) {
      advance(row, state);
      if (const int slot = batch_->checkpoints[row]; slot >= 0)
        std::copy_n(state, cache.slot_floats(), cache.slots + slot * cache.slot_floats());
    }
  });
}

Program::Id Program::causal_conv(Id id, std::vector<float> weights, std::vector<float> bias, Activation activation,
                                 int handle) {
  const StateCache state = state_of(handle);
  const Value& x = read(id);
  const int past = state.rows;
  require(
      x.rows == &every_ && x.width == state.columns && past < kMostTaps && weights.size() == size_t(past + 1) * x.width,
      "a convolution does not fit its input or its state");
  require(bias.empty() || bias.size() == size_t(x.width), "a convolution's bias does not fit its input");
  const Value& out = create(x.width, &every_);
  return record([=, this, &x, &out, weights = std::move(weights), bias = std::move(bias)] {
    const int parts = ceil_div(x.width, kConvColumns);
    pool_.run(batch_->segments * parts, [&](int task, int) {
      const StateSegment& segment = batch_->states[task / parts];
      const int column = task % parts * kConvColumns;
      const int n = std::min(kConvColumns, x.width - column);
      float* kept = state.begin(segment, size_t(column) * past, size_t(n) * past);  // [past, n]
      const auto input = [&](int token) {
        return token < 0 ? kept + (past + token) * n : x.row(segment.row + token) + column;
      };
      // The oldest row goes first, so `kept` may be its own destination.
      const auto save_after = [&](int token, float* destination) {
        for (int row = 0; row < past; row++)
          std::copy_n(input(token + 1 - past + row), n, destination + row * n);
      };
      for (int token = 0; token < segment.length; token++) {
        const float* inputs[kMostTaps];
        for (int tap = 0; tap <= past; tap++)
          inputs[tap] = input(token - past + tap);
        float* result = out.row(segment.row + token) + column;
        kernels_.convolve(inputs, weights.data() + column, x.width, past + 1, n, result);
        if (!bias.empty())
          kernels_.add(result, bias.data() + column, n, result);
        kernels_.activate(result, activation, nullptr, n, result);
        if (const int slot = batch_->checkpoints[segment.row + token]; slot >= 0)
          save_after(token, state.slots + slot * state.slot_floats() + size_t(column) * past);
      }
      save_after(segment.length - 1, kept);
    });
  });
}

Program::Id Program::scan(const std::vector<Id>& inputs, std::vector<float> decay, std::vector<float> time_bias,
                          std::vector<float> skip, int key_size, int handle) {
  const StateCache state = state_of(handle);
  const bool corrects = skip.empty();
  require(inputs.size() == (corrects ? 5 : 4), "a scan has either beta or a skip");
  for (const Id id : inputs)
    require(read(id).rows == &every_, "a scan reads every token");
  const Value& q = read(inputs[0]);
  const Value& k = read(inputs[1]);
  const Value& v = read(inputs[2]);
  const Value& times = read(inputs[3]);
  const Value& beta = read(inputs.back());
  const int heads = times.width;
  const int value_size = state.columns;
  require(beta.width == heads && decay.size() == size_t(heads) && time_bias.size() == size_t(heads) &&
              (corrects || skip.size() == size_t(heads)),
          "a scan's constants do not fit its heads");
  require(key_size >= 1 && k.width == q.width && k.width % key_size == 0 && heads % (k.width / key_size) == 0 &&
              size_t(heads) * value_size == size_t(v.width) && size_t(heads) * key_size == size_t(state.rows),
          "a scan's inputs do not fit each other or its state");
  const int sharers = heads / (k.width / key_size);
  const Value& out = create(v.width, &every_);
  return record([=, this, &q, &k, &v, &times, &beta, &out, decay = std::move(decay), time_bias = std::move(time_bias),
                 skip = std::move(skip)] {
    pool_.run(batch_->segments * heads, [&](int task, int thread) {
      const StateSegment& segment = batch_->states[task / heads];
      const int head = task % heads;
      const int row = segment.row;
      float* kept = scratch(thread);
      float* rate = kept + segment.length;
      for (int token = 0; token < segment.length; token++) {
        const float step = softplus(times.row(row + token)[head] + time_bias[head]);
        kept[token] = std::exp(decay[head] * step);
        // A tiny factor is flushed to zero, or the products would be slow subnormals.
        if (kept[token] < 1e-20f)
          kept[token] = 0;
        rate[token] = corrects ? 1 / (1 + std::exp(-beta.row(row + token)[head])) : step;
      }
      const size_t floats = size_t(key_size) * value_size;
      float* matrix = state.begin(segment, head * floats, floats);
      // Each part of the segment ends at a checkpoint, or with the last token.
      for (int first = 0, last = 0; last < segment.length; last++) {
        const int slot = batch_->checkpoints[row + last];
        if (slot < 0 && last + 1 < segment.length)
          continue;
        const Scan scan{.queries = q.row(row + first) + head / sharers * key_size,
                        .keys = k.row(row + first) + head / sharers * key_size,
                        .values = v.row(row + first) + head * value_size,
                        .out = out.row(row + first) + head * value_size,
                        .key_stride = size_t(k.width),
                        .value_stride = size_t(v.width),
                        .kept = kept + first,
                        .rate = rate + first,
                        .tokens = last + 1 - first,
                        .key_size = key_size,
                        .value_size = value_size,
                        .corrects = corrects,
                        .skip = corrects ? 0 : skip[head]};
        kernels_.scan(scan, matrix);
        if (slot >= 0)
          std::copy_n(matrix, floats, state.slots + slot * state.slot_floats() + head * floats);
        first = last + 1;
      }
    });
  });
}

}  // namespace qm
