// A recorded step: ops are added once, then the whole list runs for each batch.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>

#include "boundary.h"
#include "communicator.h"
#include "kernels.h"
#include "pool.h"

namespace qm {

// Zeroed, page-aligned memory that costs nothing until it is touched.
class Memory {
 public:
  explicit Memory(size_t bytes);
  Memory(const Memory&) = delete;
  ~Memory();

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_;
  size_t bytes_;
};

struct Limits {
  int tokens;  // in one step
  int pages;   // in the KV cache
  Type kv_type;
};

// The tokens of one step, sequence after sequence.
struct Batch {
  struct Sequence {
    int position;  // of its first token in this step
    int tokens;
    std::vector<int32_t> pages;
  };
  std::vector<int32_t> tokens;
  std::vector<Sequence> sequences;
  std::vector<int32_t> selected;  // the rows that `select` keeps
  std::span<const float> input;
};

// A matrix and its bias, which may be empty.
struct Projection {
  const Matrix* matrix;
  std::vector<float> bias;
};

class Program {
 public:
  using Id = int;  // names a value: a matrix with a row for each token, or for some of them

  // Programs may share a pool, and then run one at a time.
  Program(const Kernels& kernels, Pool& pool, Limits limits);
  Program(const Program&) = delete;

  // The ops; quantmesh_kernels/ops.py says what each computes. Matrices must outlive the program.
  Id embed(const Matrix& table, int first, int vocabulary);
  // The batch's `input`, whose token ids then mean nothing.
  Id input(int width);
  Id select(Id x);
  // A column of -1 is zero.
  Id permute(Id x, std::vector<int32_t> columns);
  Id quantize(Id x);
  // Each projection has an input of its own, quantized or not. They share one parallel loop.
  std::vector<Id> linear(const std::vector<Id>& inputs, std::vector<Projection> projections);
  // activation(first projection), times the second if there is one
  Id gated_linear(const std::vector<Id>& inputs, std::vector<Projection> projections, Activation activation);
  Id norm(Id x, std::vector<float> weight, std::vector<float> bias, float epsilon, bool centre);
  Id add(Id a, Id b);
  Id scale(Id x, float factor, float cap);
  Id rope_table(std::vector<float> frequencies, float magnitude);
  Id rope(Id x, Id rope_table, int head_size);
  Id attention(Id queries, Id keys, Id values, int head_size, int window, float scale, float cap);

  // Each token's weight for each expert: zero for all but the `active` likeliest.
  Id route(Id logits, int active, bool renormalize);
  // The rows whose weight for an expert is not zero.
  Id gather(Id x, Id weights, int expert);
  Id zeros_like(Id x);
  // Adds gathered rows, times their weights, to the rows of `total` that they came from.
  void scatter(Id x, Id total);

  // The communicator must outlive the program.
  Id all_reduce(Id x, Communicator& comm);
  Id all_gather(Id x, std::vector<int32_t> widths, Communicator& comm);

  // Ends the recording, and lets values that are never alive together share memory.
  void finish(Id result);
  int result_width() const;
  // Writes a row of `result` for each selected token.
  void run(Batch batch, std::span<float> result);
  // Gives the memory of the KV cache back to the system, from that page on. What those pages held is lost.
  void trim_cache(int first_page);

 private:
  // The tokens that a value has rows for in this step.
  struct Rows {
    int count = 0;
    // Of gathered rows: where each came from, and its weight.
    const Rows* parent = nullptr;
    std::vector<std::pair<int, float>> sources;
  };

  struct Value {
    int width;
    const Rows* rows;
    bool quantized;
    size_t born, last_read;  // as indexes of ops
    uint8_t* data = nullptr;

    float* row(int index) const { return reinterpret_cast<float*>(data) + size_t(index) * width; }
  };

  // Tokens of one sequence that attend as one task.
  struct Run {
    const Batch::Sequence* sequence;
    int row, position, tokens;
  };

  const Value& read(Id id, bool may_be_quantized = false);
  const Value& create(int width, const Rows* rows, bool quantized = false);
  Id record(std::function<void()> op);
  // Records an op that calls work(row) for each row of `out`.
  template <class Work>
  Id record_rowwise(const Value& out, Work work) {
    constexpr int kTaskFloats = 16384;  // fewer are done sooner than another thread can be told of them
    return record([this, &out, work = std::move(work)] {
      const int count = rows(out), step = ceil_div(kTaskFloats, out.width);
      pool_.run(ceil_div(count, step), [&](int task, int) {
        for (int row = task * step; row < std::min(count, (task + 1) * step); row++) work(row);
      });
    });
  }
  std::vector<const Value*> read_inputs(const std::vector<Id>& inputs, const std::vector<Projection>& projections);
  void multiply(const Projection& projection, int panel, const Value& x, float* sums) const;

  void begin(Batch batch);
  static int rows(const Value& value) { return value.rows->count; }
  float* scratch(int thread) const { return reinterpret_cast<float*>(scratch_[thread].data()); }

  const Kernels& kernels_;
  const Limits limits_;
  int vocabulary_ = kMaxExtent, input_width_ = 0;
  std::deque<Value> values_;
  std::vector<std::function<void()>> ops_;
  Value* result_ = nullptr;
  std::deque<Memory> memory_, scratch_;
  std::vector<HeadCache> caches_;  // of every layer

  Batch batch_;
  Rows every_, selected_;
  std::deque<Rows> gathered_;
  std::vector<int> positions_;  // of each token
  std::vector<Run> runs_;
  Pool& pool_;
};

}  // namespace qm
