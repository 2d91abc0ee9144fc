// The ops of quantmesh_kernels/extended_ops.py that take each token alone.
#include <cmath>

#include "program.h"

namespace qm {
namespace {

// Divides `size` values, which are `stride` apart, by their sum plus epsilon.
void normalize(float* values, int size, int stride, float epsilon) {
  float sum = 0;
  for (int i = 0; i < size; i++)
    sum += values[i * stride];
  for (int i = 0; i < size; i++)
    values[i * stride] /= sum + epsilon;
}

}  // namespace

Program::Id Program::constant(Id like, std::vector<float> values) {
  const Value& out = create(int(std::min<size_t>(values.size(), kMaxExtent + 1)), read(like, true).rows);
  return record_rowwise(out, [&out, values = std::move(values)](int row) { std::ranges::copy(values, out.row(row)); });
}

Program::Id Program::activate(Id id, Activation activation) {
  const Value& x = read(id);
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [this, &x, &out, activation](int row) {
    kernels_.activate(x.row(row), activation, nullptr, x.width, out.row(row));
  });
}

Program::Id Program::dot_heads(Id first, Id second, int head_size) {
  const Value& a = read(first);
  const Value& b = read(second);
  require(
      a.rows == b.rows && head_size >= 1 && a.width % head_size == 0 && (b.width == a.width || b.width == head_size),
      "the heads of a dot product do not fit each other");
  const Value& out = create(a.width / head_size, a.rows);
  return record([this, &a, &b, &out, head_size] {
    for_rows(rows(out), a.width, [&](int row, int) {
      for (int head = 0, at = 0; head < out.width; head++, at += head_size)
        out.row(row)[head] = kernels_.dot(a.row(row) + at, b.row(row) + at % b.width, head_size);
    });
  });
}

Program::Id Program::weighted_sum(Id parts_id, Id weights_id, int width, std::optional<Id> onto_id) {
  const Value& parts = read(parts_id);
  const Value& weights = read(weights_id);
  const Value* onto = onto_id ? &read(*onto_id) : nullptr;
  require(parts.rows == weights.rows && width >= 1 && parts.width % width == 0 &&
              weights.width % (parts.width / width) == 0,
          "the weights of a sum do not fit its parts");
  const int inputs = parts.width / width;
  const int outputs = weights.width / inputs;
  const Value& out = create(int(std::min<size_t>(size_t(outputs) * width, kMaxExtent + 1)), parts.rows);
  require(!onto || (onto->rows == out.rows && onto->width == out.width), "the terms of a sum have different shapes");
  return record_rowwise(out, [=, this, &parts, &weights, &out](int row) {
    for (int output = 0; output < outputs; output++) {
      float* sum = out.row(row) + output * width;
      if (onto)
        std::copy_n(onto->row(row) + output * width, width, sum);
      else
        std::fill_n(sum, width, 0.0f);
      for (int input = 0; input < inputs; input++)
        kernels_.add_scaled(parts.row(row) + input * width, weights.row(row)[input * outputs + output], width, sum);
    }
  });
}

Program::Id Program::softmax(Id id, int size) {
  const Value& x = read(id);
  require(size >= 1 && x.width % size == 0, "a softmax does not fit its input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [&x, &out, size](int row) {
    for (int at = 0; at < x.width; at += size) {
      const float* scores = x.row(row) + at;
      const float top = *std::max_element(scores, scores + size);
      std::transform(scores, scores + size, out.row(row) + at, [top](float score) { return std::exp(score - top); });
      normalize(out.row(row) + at, size, 1, 0);
    }
  });
}

Program::Id Program::sinkhorn(Id id, int size, int rounds, float epsilon) {
  const Value& x = read(id);
  require(size >= 1 && int64_t(size) * size == x.width, "Sinkhorn's rounds need a square matrix");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [=, &x, &out](int row) {
    float* matrix = out.row(row);
    std::transform(x.row(row), x.row(row) + x.width, matrix, [epsilon](float value) { return value + epsilon; });
    for (int round = 0; round < rounds; round++) {
      for (int i = 0; round && i < size; i++)
        normalize(matrix + i * size, size, 1, epsilon);
      for (int i = 0; i < size; i++)
        normalize(matrix + i, size, size, epsilon);
    }
  });
}

Program::Id Program::clip_length(Id id, int head_size, float limit) {
  const Value& x = read(id);
  require(head_size >= 1 && x.width % head_size == 0, "the heads do not fit their input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [=, this, &x, &out](int row) {
    for (int at = 0; at < x.width; at += head_size) {
      const float* head = x.row(row) + at;
      const float length = std::sqrt(kernels_.dot(head, head, head_size));
      kernels_.scale(head, std::min(limit / (length + 1e-6f), 1.0f), 0, head_size, out.row(row) + at);
    }
  });
}

Program::Id Program::scale_by_log_position(Id id, float growth, int start) {
  const Value& x = read(id);
  require(x.rows == &every_ && start >= 1, "a scale by position needs every token, and a start");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [=, this, &x, &out](int row) {
    const float ratio = std::max(float(batch_->positions[row] + 1) / float(start), 1.0f);
    kernels_.scale(x.row(row), 1 + growth * std::log(ratio), 0, x.width, out.row(row));
  });
}

Program::Id Program::rope_at_end(Id id, Id table_id, int head_size, bool undoes) {
  const Value& x = read(id);
  const Value& table = read(table_id);
  require(head_size >= table.width && table.width % 2 == 0 && x.width % head_size == 0 && x.rows == table.rows,
          "a RoPE table does not fit its input");
  const Value& out = create(x.width, x.rows);
  return record_rowwise(out, [=, &x, &table, &out](int row) {
    const int pairs = table.width / 2;
    std::copy_n(x.row(row), x.width, out.row(row));
    for (int end = head_size; end <= x.width; end += head_size) {
      float* pair = out.row(row) + end - table.width;
      for (int i = 0; i < pairs; i++, pair += 2) {
        const float cos = table.row(row)[i];
        const float sin = undoes ? -table.row(row)[pairs + i] : table.row(row)[pairs + i];
        const float first = pair[0];
        pair[0] = first * cos - pair[1] * sin;
        pair[1] = pair[1] * cos + first * sin;
      }
    }
  });
}

}  // namespace qm
