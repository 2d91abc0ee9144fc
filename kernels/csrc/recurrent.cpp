// The states of recurrent layers, and the ops that advance them.
#include <cmath>

#include "program.h"

namespace qm {
namespace {

constexpr int kMostTaps = 16;
constexpr int kConvColumns = 512;  // in one task

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

int Program::state_cache(int rows, int columns) {
  require(outputs_.empty(), "the program is finished");
  require(rows >= 1 && columns >= 1 && rows <= kMaxExtent && columns <= kMaxExtent, "a state's shape is out of range");
  uint8_t* slots = memory_.emplace_back(sizeof(float) * rows * columns * limits_.state_slots).data();
  states_.push_back({rows, columns, reinterpret_cast<float*>(slots)});
  batch_limits_.state_slots = limits_.state_slots;
  return int(states_.size()) - 1;
}

Program::StateCache Program::state_of(int handle) const {
  require(handle >= 0 && size_t(handle) < states_.size(), "no such state");
  return states_[handle];
}

float* Program::StateCache::begin(const StateSegment& segment, size_t offset, size_t count) const {
  float* own = slots + segment.slot * slot_floats() + offset;
  if (segment.source < 0)
    std::fill_n(own, count, 0.0f);
  else if (segment.source != segment.slot)
    std::copy_n(slots + segment.source * slot_floats() + offset, count, own);
  return own;
}

Program::Id Program::causal_conv(Id id, std::vector<float> weights, int handle) {
  const StateCache state = state_of(handle);
  const Value& x = read(id);
  const int past = state.rows;
  require(
      x.rows == &every_ && x.width == state.columns && past < kMostTaps && weights.size() == size_t(past + 1) * x.width,
      "a convolution does not fit its input or its state");
  const Value& out = create(x.width, &every_);
  return record([=, this, &x, &out, weights = std::move(weights)] {
    const int parts = ceil_div(x.width, kConvColumns);
    pool_.run(batch_->segments * parts, [&](int task, int) {
      const StateSegment& segment = batch_->states[task / parts];
      const int column = task % parts * kConvColumns, n = std::min(kConvColumns, x.width - column);
      float* kept = state.begin(segment, size_t(column) * past, size_t(n) * past);  // [past, n]
      const auto input = [&](int token) {
        return token < 0 ? kept + (past + token) * n : x.row(segment.row + token) + column;
      };
      for (int token = 0; token < segment.length; token++) {
        const float* inputs[kMostTaps];
        for (int tap = 0; tap <= past; tap++) inputs[tap] = input(token - past + tap);
        float* result = out.row(segment.row + token) + column;
        kernels_.convolve(inputs, weights.data() + column, x.width, past + 1, n, result);
        kernels_.activate(result, Activation::kSilu, nullptr, n, result);
      }
      for (int row = 0; row < past; row++) std::copy_n(input(segment.length - past + row), n, kept + row * n);
    });
  });
}

Program::Id Program::delta_rule(const std::vector<Id>& inputs, std::vector<float> decay, std::vector<float> time_bias,
                                int key_size, int handle) {
  const StateCache state = state_of(handle);
  require(inputs.size() == 5, "a delta rule has five inputs");
  for (const Id id : inputs) require(read(id).rows == &every_, "a delta rule reads every token");
  const Value &q = read(inputs[0]), &k = read(inputs[1]), &v = read(inputs[2]);
  const Value &alpha = read(inputs[3]), &beta = read(inputs[4]);
  const int heads = alpha.width, value_size = state.columns;
  require(beta.width == heads && decay.size() == size_t(heads) && time_bias.size() == size_t(heads),
          "a delta rule's constants do not fit its heads");
  require(key_size >= 1 && k.width == q.width && k.width % key_size == 0 && heads % (k.width / key_size) == 0 &&
              size_t(heads) * value_size == size_t(v.width) && size_t(heads) * key_size == size_t(state.rows),
          "a delta rule's inputs do not fit each other or its state");
  const int sharers = heads / (k.width / key_size);
  const Value& out = create(v.width, &every_);
  return record([=, this, &q, &k, &v, &alpha, &beta, &out, decay = std::move(decay), time_bias = std::move(time_bias)] {
    pool_.run(batch_->segments * heads, [&](int task, int thread) {
      const StateSegment& segment = batch_->states[task / heads];
      const int head = task % heads, row = segment.row;
      float *kept = scratch(thread), *rate = kept + segment.length;
      for (int token = 0; token < segment.length; token++) {
        kept[token] = std::exp(decay[head] * softplus(alpha.row(row + token)[head] + time_bias[head]));
        if (kept[token] < 1e-20f) kept[token] = 0;  // or the products would be slow subnormals
        rate[token] = 1 / (1 + std::exp(-beta.row(row + token)[head]));
      }
      const DeltaScan scan{.queries = q.row(row) + head / sharers * key_size,
                           .keys = k.row(row) + head / sharers * key_size,
                           .values = v.row(row) + head * value_size,
                           .out = out.row(row) + head * value_size,
                           .key_stride = size_t(k.width),
                           .value_stride = size_t(v.width),
                           .kept = kept,
                           .rate = rate,
                           .tokens = segment.length,
                           .key_size = key_size,
                           .value_size = value_size};
      const size_t floats = size_t(key_size) * value_size;
      kernels_.delta_rule(scan, state.begin(segment, head * floats, floats));
    });
  });
}

}  // namespace qm
