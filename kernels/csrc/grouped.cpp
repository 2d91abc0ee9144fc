// Grouped products, in which each matrix reads rows of its own: a layer's experts, and a matrix for each head.
//
// A layer's experts are one op, however many there are. It sorts the pairs of token and expert, and runs each stage as
// one parallel loop over the experts that have any, so experts may have any formats. In the down projection a thread
// owns columns of the result and adds the experts in order, which keeps the sum independent of the batch.
#include <utility>

#include "program.h"

namespace qm {
namespace {

// The floats that one token's input to a part takes, in whole cache lines.
size_t staged_floats(const StagedProjection& part) {
  const int columns = part.projection.matrix->columns;
  return part.quantized ? ceil_div(columns, kChunk) * sizeof(QuantizedChunk) / sizeof(float)
                        : ceil_div(columns, kTile) * kTile;
}

void check_part(const StagedProjection& part, int rows, int inputs) {
  const auto& [matrix, bias, adapter_target] = part.projection;
  require(matrix->rows == rows, "the experts' matrices do not fit each other");
  require(size_t(matrix->columns) == (part.permutation.empty() ? inputs : part.permutation.size()),
          "a matrix does not fit its input");
  require(std::ranges::all_of(part.permutation, [&](int column) { return column >= -1 && column < inputs; }),
          "a permutation does not fit its input");
  require(!part.quantized || matrix->fits_int8(), "this matrix needs a float input");
  require(bias.empty() || bias.size() == size_t(rows), "a bias does not fit its matrix");
}

bool read_one_form(const StagedProjection& a, const StagedProjection& b) {
  return a.quantized == b.quantized && a.permutation == b.permutation &&
         a.projection.matrix->rotation == b.projection.matrix->rotation;
}

Input staged_input(const StagedProjection& part, const float* rows, int count) {
  return {part.quantized ? reinterpret_cast<const QuantizedChunk*>(rows) : nullptr, rows, count};
}

}  // namespace

void Program::stage(const StagedProjection& part, const float* row, float* rows, int place, int count,
                    int thread) const {
  const int columns = part.projection.matrix->columns;
  if (!part.permutation.empty()) {
    permute_row(row, part.permutation, scratch(thread));
    row = scratch(thread);
  }
  const Rotation rotation = part.projection.matrix->rotation;
  if (part.quantized)
    quantize_row(row, columns, rotation, reinterpret_cast<QuantizedChunk*>(rows) + place, count);
  else if (rotation.size)
    kernels_.rotate(row, columns, rotation.size, rows + size_t(place) * columns);
  else
    std::copy_n(row, columns, rows + size_t(place) * columns);
}

// A step sorts its (token, expert) pairs by expert. Then each stage is one parallel loop over the experts that have
// any.
class Program::GroupedExperts {
 public:
  GroupedExperts(Program& program, const Value& x, const Value& chosen, const Value& weights,
                 std::vector<Expert> experts, Activation activation)
      : program_(program),
        x_(x),
        chosen_(chosen),
        weights_(weights),
        experts_(std::move(experts)),
        activation_(activation),
        down_(int(experts_[0].size()) - 1),
        height_(experts_[0][0].projection.matrix->rows) {
    for (int part = 0; part <= down_; part++) {
      size_t floats = 0;
      for (const Expert& expert : experts_) {
        require(expert.size() == experts_[0].size(), "the experts' matrices do not fit each other");
        check_part(expert[part], part == down_ ? x.width : height_, part == down_ ? height_ : x.width);
        floats = std::max(floats, staged_floats(expert[part]));
        program.need_scratch(expert[part].permutation.size());
      }
      staged_.push_back(&for_each_pair(floats));
    }
    for (const Expert& expert : experts_)
      shares_input_.push_back(down_ == 1 || read_one_form(expert[0], expert[1]));
    hidden_ = &for_each_pair(height_);
    program.need_scratch(size_t(program.limits_.tokens) * chosen.width * 2 * kPanel);
    out_ = &program.create(x.width, x.rows);
  }

  void run() {
    sort_pairs();
    program_.for_rows(int(pairs_.size()), x_.width, [&](int pair, int thread) {
      const Group& group = groups_[pairs_[pair].group];
      stage(group, 0, pair, x_.row(pairs_[pair].token), thread);
      if (!shares_input_[group.expert])
        stage(group, 1, pair, x_.row(pairs_[pair].token), thread);
    });
    activate();
    program_.for_rows(int(pairs_.size()), height_, [&](int pair, int thread) {
      stage(groups_[pairs_[pair].group], down_, pair, hidden(pair), thread);
    });
    project_down();
  }

 private:
  struct Pair {
    int token, group;
    float weight;
  };
  // An expert that has tokens in this step, and where its pairs are.
  struct Group {
    int expert, first, count;
  };

  // Makes a buffer of that many floats for each pair.
  const Value& for_each_pair(size_t floats) {
    return program_.create(int(std::min<size_t>(floats * chosen_.width, kMaxExtent + 1)), x_.rows);
  }
  float* hidden(int pair) const { return hidden_->row(0) + size_t(pair) * height_; }
  float* staged(const Group& group, int part) const {
    return staged_[part]->row(0) + size_t(group.first) * (staged_[part]->width / chosen_.width);
  }
  Input input(const Group& group, int part) const {
    return staged_input(experts_[group.expert][part], staged(group, part), group.count);
  }

  template <class Use>
  void each_route(Use use) const {
    for (int token = 0; token < rows(x_); token++)
      for (int slot = 0; slot < chosen_.width; slot++) {
        const float expert = chosen_.row(token)[slot];
        const float weight = weights_.row(token)[slot];
        if (weight != 0 && expert >= 0 && expert < float(experts_.size()))
          use(token, int(expert), weight);
      }
  }

  void sort_pairs() {
    by_expert_.assign(experts_.size(), 0);  // It first holds each expert's number of pairs, and then its group.
    each_route([&](int, int expert, float) { by_expert_[expert]++; });
    groups_.clear();
    int total = 0;
    for (int expert = 0; expert < int(experts_.size()); expert++) {
      if (!by_expert_[expert])
        continue;
      groups_.push_back({expert, total, 0});
      total += std::exchange(by_expert_[expert], int(groups_.size()) - 1);
    }
    pairs_.resize(total);
    each_route([&](int token, int expert, float weight) {
      Group& group = groups_[by_expert_[expert]];
      pairs_[group.first + group.count++] = {token, by_expert_[expert], weight};
    });
  }

  // Puts one pair's row among its group's, in the form that a part of the expert reads.
  void stage(const Group& group, int index, int pair, const float* row, int thread) const {
    program_.stage(experts_[group.expert][index], row, staged(group, index), pair - group.first, group.count, thread);
  }

  void activate() const {
    const int panels = ceil_div(height_, kPanel);
    program_.pool_.run(int(groups_.size()) * panels, [&](int task, int thread) {
      const Group& group = groups_[task / panels];
      const Expert& expert = experts_[group.expert];
      program_.multiply_gated(expert[0].projection, input(group, 0), down_ == 2 ? &expert[1].projection : nullptr,
                              input(group, shares_input_[group.expert] ? 0 : 1), activation_, task % panels,
                              program_.scratch(thread), hidden(group.first));
    });
  }

  // A task owns some columns of the result, and adds the experts in order. So a token's sum is the same in any batch.
  void project_down() const {
    const int width = out_->width;
    const int panels = ceil_div(width, kPanel);
    // There are few tasks, so that each reads long runs of weights.
    const int tasks = std::min(panels, 2 * program_.pool_.threads());
    program_.pool_.run(tasks, [&](int task, int thread) {
      const int begin = panels * task / tasks;
      const int end = panels * (task + 1) / tasks;
      for (int token = 0; token < rows(x_); token++)
        std::fill(out_->row(token) + begin * kPanel, out_->row(token) + std::min(end * kPanel, width), 0.0f);
      float* sums = program_.scratch(thread);
      for (const Group& group : groups_)
        for (int panel = begin; panel < end; panel++) {
          program_.multiply(experts_[group.expert][down_].projection, panel, input(group, down_), sums);
          const int count = std::min(kPanel, width - panel * kPanel);
          for (int i = 0; i < group.count; i++) {
            const Pair pair = pairs_[group.first + i];
            float* __restrict to = out_->row(pair.token) + panel * kPanel;
            for (int column = 0; column < count; column++)
              to[column] += pair.weight * sums[i * kPanel + column];
          }
        }
    });
  }

  Program& program_;
  const Value &x_, &chosen_, &weights_;
  const std::vector<Expert> experts_;
  const Activation activation_;
  const int down_;                    // The index of an expert's down projection.
  const int height_;                  // The size of an expert's hidden layer.
  std::vector<bool> shares_input_;    // Whether an expert's first parts read the input in one form.
  std::vector<const Value*> staged_;  // The inputs of each part.
  const Value *hidden_, *out_;

  std::vector<int> by_expert_;
  std::vector<Group> groups_;
  std::vector<Pair> pairs_;
};

// A task is one head, for every token. Its scratch holds a permuted row, then the staged rows, then a panel's sums.
Program::Id Program::linear_by_head(Id id, StagedProjection part, int heads) {
  const Value& x = read(id);
  const int all_rows = part.projection.matrix->rows;
  require(heads >= 1 && heads <= all_rows / kPanel && x.width % heads == 0 && all_rows % (heads * kPanel) == 0,
          "the heads do not fit their input, or are not whole panels");
  const int inputs = x.width / heads;
  const int panels = all_rows / heads / kPanel;
  check_part(part, all_rows, inputs);
  const size_t staged_at = ceil_div(int(part.permutation.size()), kTile) * kTile;
  const size_t sums_at = staged_at + staged_floats(part) * limits_.tokens;
  need_scratch(sums_at + size_t(limits_.tokens) * kPanel);
  const Value& out = create(all_rows, x.rows);
  return record([=, this, &x, &out, part = std::move(part)] {
    const int count = rows(x);
    pool_.run(count ? heads : 0, [&](int head, int thread) {
      float* staged = scratch(thread) + staged_at;
      float* sums = scratch(thread) + sums_at;
      for (int row = 0; row < count; row++)
        stage(part, x.row(row) + head * inputs, staged, row, count, thread);
      for (int panel = head * panels; panel < (head + 1) * panels; panel++) {
        multiply(part.projection, panel, staged_input(part, staged, count), sums);
        for (int row = 0; row < count; row++)
          std::copy_n(sums + row * kPanel, kPanel, out.row(row) + panel * kPanel);
      }
    });
  });
}

Program::Id Program::moe(Id x_id, Id chosen_id, Id weights_id, std::vector<Expert> experts, Activation activation) {
  const Value& x = read(x_id);
  const Value& chosen = read(chosen_id);
  const Value& weights = read(weights_id);
  require(chosen.rows == x.rows && weights.rows == x.rows && chosen.width == weights.width,
          "the routes do not fit the rows");
  require(size_t(limits_.tokens) * chosen.width <= kMaxExtent, "a step has too many pairs of a token and an expert");
  require(!experts.empty() && (experts[0].size() == 2 || experts[0].size() == 3),
          "an expert has two or three matrices");
  const auto grouped = std::make_shared<GroupedExperts>(*this, x, chosen, weights, std::move(experts), activation);
  return record([grouped] { grouped->run(); });
}

}  // namespace qm
