// Each op checks its operands once, when it is recorded, and shares its kernel out among the threads when it runs.
//
// Q, K and V stay separate matrices, so their formats may differ. They share one quantized input and one parallel loop,
// as gate and up do.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace qm {
namespace {

int panels_of(const Projection& projection) { return ceil_div(projection.matrix->rows, kPanel); }

}  // namespace

// Many tokens are taken in groups, so that their activations stay in the second-level cache. With many threads the
// groups shrink, until each thread has several tasks.
template <class Work>
void Program::for_panels(int panels, int tokens, const Work& work) {
  constexpr int kLeastTokens = 48;
  constexpr int kMostTokens = 132;
  constexpr int kTasksPerThread = 4;
  const int for_threads = std::min(ceil_div(kTasksPerThread * pool_.threads(), panels), tokens / kLeastTokens);
  const int groups = std::max(ceil_div(tokens, kMostTokens), for_threads);
  pool_.run(groups * panels, [&](int task, int thread) {
    const int group = task / panels;
    const int first = tokens * int64_t(group) / groups;
    work(task % panels, first, int(tokens * int64_t(group + 1) / groups) - first, thread);
  });
}

Program::Id Program::embed(const Matrix& table, int first, int vocabulary) {
  require(first >= 0 && vocabulary >= table.rows && first <= vocabulary - table.rows,
          "a table does not fit the vocabulary");
  const Value& out = create(table.columns, &every_);
  batch_limits_.vocabulary = std::min(batch_limits_.vocabulary, vocabulary);
  return record_rowwise(out, [this, &table, &out, first](int row) {
    if (const int table_row = batch_->tokens[row] - first; table_row >= 0 && table_row < table.rows)
      kernels_.read_row(table, table_row, out.row(row));
    else
      std::fill_n(out.row(row), out.width, 0.0f);
  });
}

Program::Id Program::input(const std::string& name, int width) {
  const Value& out = create(width, &every_);
  require(batch_limits_.input_widths.emplace(name, width).second, "an input is read twice");
  return record([this, &out, name] { std::copy_n(batch_->input(name), size_t(rows(out)) * out.width, out.row(0)); });
}

Program::Id Program::overlay(Id id, const std::string& name, bool adds) {
  const Value& x = read(id);
  const Value& out = create(x.width, x.rows);
  require(batch_limits_.overlay_widths.emplace(name, x.width).second, "an overlay is read twice");
  return record_rowwise(out, [this, &x, &out, name, adds](int row) {
    const int token = x.rows == &selected_ ? batch_->selected[row] : row;
    const int image_row = batch_->image_rows.empty() ? -1 : batch_->image_rows[token];
    const float* given = image_row < 0 ? nullptr : batch_->input(name) + size_t(image_row) * x.width;
    if (given && adds)
      kernels_.add(x.row(row), given, x.width, out.row(row));
    else
      std::copy_n(given ? given : x.row(row), x.width, out.row(row));
  });
}

Program::Id Program::select(Id id) {
  const Value& x = read(id);
  require(x.rows == &every_, "rows are selected from those of every token");
  const Value& out = create(x.width, &selected_);
  return record_rowwise(
      out, [this, &x, &out](int row) { std::copy_n(x.row(batch_->selected[row]), x.width, out.row(row)); });
}

Program::Id Program::permute(Id id, std::vector<int32_t> columns) {
  const Value& x = read(id);
  require(std::ranges::all_of(columns, [&](int c) { return c >= -1 && c < x.width; }),
          "a permutation does not fit its input");
  const Value& out = create(int(std::min<size_t>(columns.size(), kMaxExtent + 1)), x.rows);
  return record_rowwise(
      out, [&x, &out, columns = std::move(columns)](int row) { permute_row(x.row(row), columns, out.row(row)); });
}

Program::Id Program::concat(Id first, Id second) {
  const Value& a = read(first);
  const Value& b = read(second);
  require(a.rows == b.rows, "values side by side have different rows");
  const Value& out = create(a.width + b.width, a.rows);
  return record_rowwise(out, [&a, &b, &out](int row) {
    std::copy_n(b.row(row), b.width, std::copy_n(a.row(row), a.width, out.row(row)));
  });
}

Program::Id Program::rotate(Id id, int rotation) {
  const Value& x = read(id);
  check_rotation(rotation, x.width);
  const Value& out = create(x.width, x.rows);
  return record_rowwise(
      out, [this, &x, &out, rotation](int row) { kernels_.rotate(x.row(row), x.width, rotation, out.row(row)); });
}

void Program::quantize_row(const float* row, int columns, Rotation rotation, QuantizedChunk* out,
                           size_t chunk_stride) const {
  if (!rotation.size)
    return kernels_.quantize(row, columns, out, chunk_stride);
  if (rotation.is_coarse)
    return kernels_.quantize_rotated(row, columns, rotation.size, out, chunk_stride);
  for (int column = 0; column < columns; column += kChunk, out += chunk_stride) {
    alignas(kLine) float rotated[kChunk];
    const int count = std::min(kChunk, columns - column);
    kernels_.rotate(row + column, count, rotation.size, rotated);
    kernels_.quantize(rotated, count, out, chunk_stride);
  }
}

Program::Id Program::quantize(Id id, int rotation, bool is_coarse) {
  const Value& x = read(id);
  if (rotation || is_coarse)
    check_rotation(rotation, x.width);
  const Value& out = create(x.width, x.rows, true);
  values_.back().rotation = {rotation, is_coarse};
  return record_rowwise(out, [this, &x, &out](int row) {
    quantize_row(x.row(row), x.width, out.rotation, reinterpret_cast<QuantizedChunk*>(out.data) + row, rows(out));
  });
}

std::vector<const Program::Value*> Program::read_inputs(const Value& source, const std::vector<Id>& inputs,
                                                        const std::vector<Projection>& projections) {
  require(!inputs.empty() && inputs.size() == projections.size(), "each projection has one input");
  std::vector<const Value*> values;
  for (const auto& [matrix, bias, adapter_target] : projections) {
    const Value& x = *values.emplace_back(&read(inputs[values.size()], true));
    require(matrix && x.width == matrix->columns, "a matrix does not fit its input");
    require(x.rows == source.rows, "the inputs have different rows");
    require(!x.quantized || matrix->fits_int8(), "this matrix needs a float input");
    require(!x.quantized || x.rotation == matrix->rotation, "a matrix and its input are not rotated alike");
    require(bias.empty() || bias.size() == size_t(matrix->rows), "a bias does not fit its matrix");
  }
  return values;
}

void Program::multiply(const Projection& projection, int panel, const Input& x, float* sums) const {
  kernels_.multiply(*projection.matrix, panel, x, sums);
  if (projection.bias.empty())
    return;
  const int count = std::min(kPanel, projection.matrix->rows - panel * kPanel);
  for (int row = 0; row < x.tokens; row++)
    kernels_.add(sums + row * kPanel, projection.bias.data() + panel * kPanel, count, sums + row * kPanel);
}

// `out` is [token, all of the matrix's rows], and this fills the panel's part.
void Program::multiply_gated(const Projection& first, const Input& x, const Projection* second, const Input& second_x,
                             Activation activation, int panel, float* sums, float* out) const {
  float* factors = sums + size_t(x.tokens) * kPanel;
  multiply(first, panel, x, sums);
  if (second)
    multiply(*second, panel, second_x, factors);
  activate_panel(first.matrix->rows, panel, x.tokens, activation, sums, second ? factors : nullptr, out);
}

void Program::activate_panel(int height, int panel, int tokens, Activation activation, const float* sums,
                             const float* factors, float* out) const {
  const int start = panel * kPanel;
  const int width = std::min(kPanel, height - start);
  for (size_t row = 0; row < size_t(tokens); row++)
    kernels_.activate(sums + row * kPanel, activation, factors ? factors + row * kPanel : nullptr, width,
                      out + row * height + start);
}

std::vector<Program::Id> Program::linear(Id id, const std::vector<Id>& inputs, std::vector<Projection> projections) {
  const Value& x = read(id);
  const auto xs = read_inputs(x, inputs, projections);
  std::vector<Id> ids;
  std::vector<const Value*> outs;
  int panels = 0;
  for (const Projection& projection : projections) {
    ids.push_back(Id(values_.size()));
    outs.push_back(&create(projection.matrix->rows, xs[0]->rows));
    panels += panels_of(projection);
  }
  record([this, &x, xs, outs, panels, projections = std::move(projections)] {
    reduce_for_adapters(x, projections);
    for_panels(panels, rows(*xs[0]), [&](int panel, int token, int count, int thread) {
      size_t i = 0;
      while (panel >= panels_of(projections[i]))
        panel -= panels_of(projections[i++]);
      float* sums = scratch(thread);
      multiply(projections[i], panel, input_of(*xs[i], token, count), sums);
      add_adapted(x, projections[i], i, panel, token, count, sums);
      const int first = panel * kPanel;
      const int width = std::min(kPanel, outs[i]->width - first);
      for (int row = 0; row < count; row++)
        std::copy_n(sums + row * kPanel, width, outs[i]->row(token + row) + first);
    });
  });
  return ids;
}

Program::Id Program::gated_linear(Id id, const std::vector<Id>& inputs, std::vector<Projection> projections,
                                  Activation activation) {
  const Value& x = read(id);
  const auto xs = read_inputs(x, inputs, projections);
  require(xs.size() <= 2 && projections.front().matrix->rows == projections.back().matrix->rows,
          "a gate has as many rows as what it gates");
  const Value& out = create(projections[0].matrix->rows, xs[0]->rows);
  return record([this, &x, xs, &out, activation, projections = std::move(projections)] {
    reduce_for_adapters(x, projections);
    for_panels(panels_of(projections[0]), rows(out), [&](int panel, int token, int count, int thread) {
      float* const sums[] = {scratch(thread), xs.size() == 2 ? scratch(thread) + size_t(count) * kPanel : nullptr};
      for (size_t i = 0; i < xs.size(); i++) {
        multiply(projections[i], panel, input_of(*xs[i], token, count), sums[i]);
        add_adapted(x, projections[i], i, panel, token, count, sums[i]);
      }
      activate_panel(out.width, panel, count, activation, sums[0], sums[1], out.row(token));
    });
  });
}

Program::Id Program::norm(Id id, std::vector<float> weight, std::vector<float> bias, float epsilon, bool centre,
                          int groups) {
  const Value& x = read(id);
  require(!weight.empty() && x.width % weight.size() == 0, "a norm's weight does not fit its input");
  require(groups >= 1 && weight.size() % groups == 0, "a norm's groups do not fit its weight");
  require(bias.empty() || bias.size() == weight.size(), "a norm's bias does not fit its weight");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [=, this, &x, &out, weight = std::move(weight), bias = std::move(bias)](int row) {
    const int n = int(weight.size()) / groups;
    for (int at = 0, group = 0; at < x.width; at += n, group = group + 1 < groups ? group + 1 : 0) {
      const float* group_bias = bias.empty() ? nullptr : bias.data() + group * n;
      kernels_.norm(x.row(row) + at, weight.data() + group * n, group_bias, epsilon, centre, n, out.row(row) + at);
    }
  });
}

Program::Id Program::add(Id first, Id second) {
  const Value& a = read(first);
  const Value& b = read(second);
  require(a.width == b.width && a.rows == b.rows, "the terms of a sum have different shapes");
  const Value& out = create(a.width, a.rows);
  return record_rowwise(out,
                        [this, &a, &b, &out](int row) { kernels_.add(a.row(row), b.row(row), a.width, out.row(row)); });
}

Program::Id Program::scale(Id id, float factor, float cap) {
  const Value& x = read(id);
  const Value& out = create(x.width, x.rows);
  return record_rowwise(
      out, [this, &x, &out, factor, cap](int row) { kernels_.scale(x.row(row), factor, cap, x.width, out.row(row)); });
}

Program::Id Program::clamp(Id id, float least, float most) {
  const Value& x = read(id);
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [&x, &out, least, most](int row) {
    std::transform(x.row(row), x.row(row) + x.width, out.row(row),
                   [=](float value) { return std::min(std::max(value, least), most); });
  });
}

Program::Id Program::gate(Id id, Id gates_id, Activation activation) {
  const Value& x = read(id);
  const Value& gates = read(gates_id);
  require(gates.rows == x.rows && x.width % gates.width == 0, "the gates do not fit their input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [this, &x, &gates, &out, activation](int row) {
    if (gates.width == x.width)
      return kernels_.activate(gates.row(row), activation, x.row(row), x.width, out.row(row));
    const int head_size = x.width / gates.width;
    for (int head = 0; head < gates.width; head++) {
      float factor;
      kernels_.activate(gates.row(row) + head, activation, nullptr, 1, &factor);
      kernels_.scale(x.row(row) + head * head_size, factor, 0, head_size, out.row(row) + head * head_size);
    }
  });
}

Program::Id Program::scale_by_position(Id id, float growth, int period) {
  const Value& x = read(id);
  require(x.rows == &every_ && period >= 1, "a scale by position needs every token, and a period");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [this, &x, &out, growth, period](int row) {
    const float factor = 1 + growth * std::log1p(float(batch_->positions[row] / period));
    kernels_.scale(x.row(row), factor, 0, x.width, out.row(row));
  });
}

Program::Id Program::choose_by_length(Id short_id, Id long_id, int limit) {
  const Value& if_short = read(short_id);
  const Value& if_long = read(long_id);
  require(if_short.rows == &every_ && if_long.rows == &every_ && if_short.width == if_long.width,
          "a choice by length needs two values of one width, with every token");
  const Value& out = create(if_short.width, &every_);
  return record_rowwise(out, [this, &if_short, &if_long, &out, limit](int row) {
    std::copy_n((batch_->totals[row] > limit ? if_long : if_short).row(row), out.width, out.row(row));
  });
}

Program::Id Program::rope_table(std::vector<float> frequencies, float magnitude, int period) {
  require(period >= 1, "a period is out of range");
  const Value& out = create(int(std::min<size_t>(2 * frequencies.size(), kMaxExtent + 1)), &every_);
  return record_rowwise(out, [this, &out, frequencies = std::move(frequencies), magnitude, period](int row) {
    for (size_t i = 0; i < frequencies.size(); i++) {
      const float angle = float(batch_->rope_positions[row] / period * period) * frequencies[i];
      out.row(row)[i] = std::cos(angle) * magnitude;
      out.row(row)[frequencies.size() + i] = std::sin(angle) * magnitude;
    }
  });
}

Program::Id Program::rope(Id id, Id table_id, int head_size) {
  const Value& x = read(id);
  const Value& table = read(table_id);
  require(head_size >= table.width && x.width % head_size == 0 && x.rows == table.rows,
          "a RoPE table does not fit its input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [this, &x, &table, &out, head_size](int row) {
    kernels_.rope(x.row(row), table.row(row), table.width / 2, head_size, x.width / head_size, out.row(row));
  });
}

}  // namespace qm
