// Each op checks its operands once, when it is recorded, and shares its kernel out among the threads when it runs.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace qm {
namespace {

int panels_of(const Projection& projection) { return ceil_div(projection.matrix->rows, kPanel); }

}  // namespace

Program::Id Program::embed(const Matrix& table, int first, int vocabulary) {
  require(first >= 0 && vocabulary >= table.rows && first <= vocabulary - table.rows,
          "a table does not fit the vocabulary");
  const Value& out = create(table.columns, &every_);
  vocabulary_ = std::min(vocabulary_, vocabulary);
  return record_rowwise(out, [this, &table, &out, first](int row) {
    if (const int own = batch_.tokens[row] - first; own >= 0 && own < table.rows)
      kernels_.read_row(table, own, out.row(row));
    else
      std::fill_n(out.row(row), out.width, 0.0f);
  });
}

Program::Id Program::input(int width) {
  require(!input_width_, "a program has one input");
  const Value& out = create(width, &every_);
  input_width_ = width;
  return record_rowwise(out, [this, &out](int row) {
    std::copy_n(batch_.input.data() + size_t(row) * out.width, out.width, out.row(row));
  });
}

Program::Id Program::select(Id id) {
  const Value& x = read(id);
  require(x.rows == &every_, "rows are selected from those of every token");
  const Value& out = create(x.width, &selected_);
  return record_rowwise(out,
                        [this, &x, &out](int row) { std::copy_n(x.row(batch_.selected[row]), x.width, out.row(row)); });
}

Program::Id Program::permute(Id id, std::vector<int32_t> columns) {
  const Value& x = read(id);
  require(std::ranges::all_of(columns, [&](int c) { return c >= -1 && c < x.width; }),
          "a permutation does not fit its input");
  const Value& out = create(int(std::min<size_t>(columns.size(), kMaxExtent + 1)), x.rows);
  return record_rowwise(out, [&x, &out, columns = std::move(columns)](int row) {
    std::ranges::transform(columns, out.row(row),
                           [from = x.row(row)](int column) { return column < 0 ? 0 : from[column]; });
  });
}

Program::Id Program::quantize(Id id) {
  const Value &x = read(id), &out = create(x.width, x.rows, true);
  return record_rowwise(out, [this, &x, &out](int row) {
    kernels_.quantize(x.row(row), x.width, reinterpret_cast<QuantizedChunk*>(out.data) + row, rows(out));
  });
}

std::vector<const Program::Value*> Program::read_inputs(const std::vector<Id>& inputs,
                                                        const std::vector<Projection>& projections) {
  require(!inputs.empty() && inputs.size() == projections.size(), "each projection has one input");
  std::vector<const Value*> values;
  for (const auto& [matrix, bias] : projections) {
    const Value& x = *values.emplace_back(&read(inputs[values.size()], true));
    require(matrix && x.width == matrix->columns, "a matrix does not fit its input");
    require(x.rows == values[0]->rows, "the inputs have different rows");
    require(!x.quantized || matrix->fits_int8(), "this matrix needs a float input");
    require(bias.empty() || bias.size() == size_t(matrix->rows), "a bias does not fit its matrix");
  }
  return values;
}

void Program::multiply(const Projection& projection, int panel, const Value& x, float* sums) const {
  const auto* quantized = x.quantized ? reinterpret_cast<const QuantizedChunk*>(x.data) : nullptr;
  kernels_.multiply(*projection.matrix, panel, {quantized, x.row(0), rows(x)}, sums);
  if (projection.bias.empty()) return;
  const int count = std::min(kPanel, projection.matrix->rows - panel * kPanel);
  for (int row = 0; row < rows(x); row++)
    kernels_.add(sums + row * kPanel, projection.bias.data() + panel * kPanel, count, sums + row * kPanel);
}

std::vector<Program::Id> Program::linear(const std::vector<Id>& inputs, std::vector<Projection> projections) {
  const auto xs = read_inputs(inputs, projections);
  std::vector<Id> ids;
  std::vector<const Value*> outs;
  int panels = 0;
  for (const Projection& projection : projections) {
    ids.push_back(Id(values_.size()));
    outs.push_back(&create(projection.matrix->rows, xs[0]->rows));
    panels += panels_of(projection);
  }
  record([this, xs, outs, panels, projections = std::move(projections)] {
    const int count = rows(*xs[0]);
    pool_.run(count ? panels : 0, [&](int panel, int thread) {
      size_t i = 0;
      while (panel >= panels_of(projections[i])) panel -= panels_of(projections[i++]);
      float* sums = scratch(thread);
      multiply(projections[i], panel, *xs[i], sums);
      const int first = panel * kPanel, width = std::min(kPanel, outs[i]->width - first);
      for (int row = 0; row < count; row++) std::copy_n(sums + row * kPanel, width, outs[i]->row(row) + first);
    });
  });
  return ids;
}

Program::Id Program::gated_linear(const std::vector<Id>& inputs, std::vector<Projection> projections,
                                  Activation activation) {
  const auto xs = read_inputs(inputs, projections);
  require(xs.size() <= 2 && projections.front().matrix->rows == projections.back().matrix->rows,
          "a gate has as many rows as what it gates");
  const Value& out = create(projections[0].matrix->rows, xs[0]->rows);
  return record([this, xs, &out, activation, projections = std::move(projections)] {
    const int count = rows(out);
    pool_.run(count ? panels_of(projections[0]) : 0, [&](int panel, int thread) {
      float *sums = scratch(thread), *factors = sums + size_t(count) * kPanel;
      const bool gated = xs.size() == 2;
      multiply(projections[0], panel, *xs[0], sums);
      if (gated) multiply(projections[1], panel, *xs[1], factors);
      const int first = panel * kPanel, width = std::min(kPanel, out.width - first);
      for (int row = 0; row < count; row++)
        kernels_.activate(sums + row * kPanel, activation, gated ? factors + row * kPanel : nullptr, width,
                          out.row(row) + first);
    });
  });
}

Program::Id Program::norm(Id id, std::vector<float> weight, std::vector<float> bias, float epsilon, bool centre) {
  const Value& x = read(id);
  require(!weight.empty() && x.width % weight.size() == 0, "a norm's weight does not fit its input");
  require(bias.empty() || bias.size() == weight.size(), "a norm's bias does not fit its weight");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out,
                        [this, &x, &out, weight = std::move(weight), bias = std::move(bias), epsilon, centre](int row) {
                          const int n = int(weight.size());
                          for (int at = 0; at < x.width; at += n)
                            kernels_.norm(x.row(row) + at, weight.data(), bias.empty() ? nullptr : bias.data(), epsilon,
                                          centre, n, out.row(row) + at);
                        });
}

Program::Id Program::add(Id first, Id second) {
  const Value &a = read(first), &b = read(second);
  require(a.width == b.width && a.rows == b.rows, "the terms of a sum have different shapes");
  const Value& out = create(a.width, a.rows);
  return record_rowwise(out,
                        [this, &a, &b, &out](int row) { kernels_.add(a.row(row), b.row(row), a.width, out.row(row)); });
}

Program::Id Program::scale(Id id, float factor, float cap) {
  const Value &x = read(id), &out = create(x.width, x.rows);
  return record_rowwise(
      out, [this, &x, &out, factor, cap](int row) { kernels_.scale(x.row(row), factor, cap, x.width, out.row(row)); });
}

Program::Id Program::rope_table(std::vector<float> frequencies, float magnitude) {
  const Value& out = create(int(std::min<size_t>(2 * frequencies.size(), kMaxExtent + 1)), &every_);
  return record_rowwise(out, [this, &out, frequencies = std::move(frequencies), magnitude](int row) {
    for (size_t i = 0; i < frequencies.size(); i++) {
      const float angle = float(positions_[row]) * frequencies[i];
      out.row(row)[i] = std::cos(angle) * magnitude;
      out.row(row)[frequencies.size() + i] = std::sin(angle) * magnitude;
    }
  });
}

Program::Id Program::rope(Id id, Id table_id, int head_size) {
  const Value &x = read(id), &table = read(table_id);
  require(head_size >= table.width && x.width % head_size == 0 && x.rows == table.rows,
          "a rotation does not fit its input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [this, &x, &table, &out, head_size](int row) {
    kernels_.rope(x.row(row), table.row(row), table.width / 2, head_size, x.width / head_size, out.row(row));
  });
}

Program::Id Program::attention(Id queries, Id keys, Id values, int head_size, int window, float scale, float cap) {
  const Value &q = read(queries), &k = read(keys), &v = read(values);
  require(q.rows == &every_ && k.rows == &every_ && v.rows == &every_, "attention reads every token");
  require(head_size >= 1 && k.width % head_size == 0 && k.width == v.width && q.width % k.width == 0,
          "queries, keys and values do not fit the head size or each other");
  require(window >= 0, "a window cannot be negative");
  const int kv_heads = k.width / head_size, group = q.width / k.width;

  // Head by head, so that a sequence whose pages are consecutive is read as one stream.
  std::vector<HeadCache> caches;
  const size_t scales = limits_.kv_type == Type::kInt8 ? kPage * sizeof(float) : 0;
  const size_t key_page = size_t(head_size) * kPage * size_of(limits_.kv_type) + scales;
  const size_t value_page = size_t(ceil_div(head_size, kTile)) * kTile * kPage * size_of(limits_.kv_type) + scales;
  uint8_t* at = memory_.emplace_back((key_page + value_page) * limits_.pages * kv_heads).data();
  for (int head = 0; head < kv_heads; head++, at += (key_page + value_page) * limits_.pages)
    caches.push_back({limits_.kv_type, head_size, at, at + key_page * limits_.pages, key_page, value_page});
  caches_.insert(caches_.end(), caches.begin(), caches.end());

  const Value& out = create(q.width, &every_);
  return record([=, this, &q, &k, &v, &out] {
    const auto store = [&](const Run& run, int head) {
      for (int i = 0; i < run.tokens; i++)
        kernels_.store_kv(caches[head], run.sequence->pages[(run.position + i) / kPage], (run.position + i) % kPage,
                          k.row(run.row + i) + head * head_size, v.row(run.row + i) + head * head_size);
    };
    const int runs = int(runs_.size());
    // With more threads than tasks, the heads that share keys are dealt out too.
    const int parts = std::clamp(pool_.threads() / (kv_heads * runs), 1, group);
    // A run that is its sequence's only one can store and attend in one go, while the lines are still in its cache.
    const bool alone = parts == 1 && runs_.size() == batch_.sequences.size();
    if (!alone) pool_.run(kv_heads * runs, [&](int task, int) { store(runs_[task % runs], task / runs); });
    pool_.run(kv_heads * runs * parts, [&](int task, int thread) {
      const Run& run = runs_[task % runs];
      const int head = task / runs / parts, part = task / runs % parts;
      const int from = group * part / parts, heads = group * (part + 1) / parts - from;
      const int first = (head * group + from) * head_size;
      if (alone) store(run, head);
      const Queries some{q.row(run.row) + first, out.row(run.row) + first,   size_t(q.width), run.tokens, heads,
                         run.position,           run.sequence->pages.data(), window,          scale,      cap};
      kernels_.attend(caches[head], some, scratch(thread), size_t(ceil_div(run.position + run.tokens, kPage)) * kPage);
    });
  });
}

}  // namespace qm
