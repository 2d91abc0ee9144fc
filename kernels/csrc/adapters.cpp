// Low-rank adapters: which rows of a step have which, and what they add to a product.
#include "program.h"

namespace qm {

int Program::add_adapter_target(const std::string& name, const Matrix& matrix, Id x) {
  require(outputs_.empty(), "the program is finished");
  const int width = read(x).width;
  const AdapterTarget& found =
      adapter_targets_.try_emplace(name, AdapterTarget{int(adapter_targets_.size()), matrix.rows, width}).first->second;
  require(found.height == matrix.rows && found.width == width, "two matrices have one name");
  return found.index;
}

void Program::add_adapter(int number, const std::map<std::string, LowRank>& by_name) {
  const std::lock_guard lock(pool_.mutex);
  require(!outputs_.empty() && number >= 1 && !adapters_.contains(number), "this adapter cannot be added now");
  Adapter adapter(adapter_targets_.size());
  for (const auto& [name, change] : by_name) {
    const auto found = adapter_targets_.find(name);
    require(found != adapter_targets_.end(), "an adapter names a matrix that it cannot change");
    const auto& [index, height, width] = found->second;
    const size_t rank = change.rank;
    const size_t panels = ceil_div(height, kPanel);
    require(change.rank >= 1 && change.rank <= 1 << 12 && change.down.size() == rank * width &&
                change.up.size() == panels * rank * kPanel,
            "an adapter does not fit its matrix");
    adapter[index] = change;
    most_rank_ = std::max(most_rank_, change.rank);
  }
  adapters_[number] = std::move(adapter);
}

void Program::remove_adapter(int number) {
  const std::lock_guard lock(pool_.mutex);
  adapters_.erase(number);
}

void Program::assign_adapters(const Batch& batch) {
  constexpr int kGroupRows = 8;
  for (Rows* step_rows : {&every_, &selected_}) {
    *step_rows = {step_rows->count, {}, {}, {}};
    if (batch.adapters.empty())
      continue;
    for (int row = 0; row < step_rows->count; row++) {
      const int number = batch.adapters[step_rows == &every_ ? row : batch.selected[row]];
      require(!number || adapters_.contains(number), "a batch names an adapter that was not added");
      step_rows->adapters.push_back(number ? &adapters_[number] : nullptr);
      if (number)
        step_rows->by_adapter.push_back(row);
    }
    const auto adapter_of = [step_rows](int row) { return step_rows->adapters[row]; };
    std::ranges::stable_sort(step_rows->by_adapter, {}, adapter_of);
    for (int i = 0; i < int(step_rows->by_adapter.size()); i++)
      if (!i || i - step_rows->groups.back() == kGroupRows ||
          adapter_of(step_rows->by_adapter[i]) != adapter_of(step_rows->by_adapter[i - 1]))
        step_rows->groups.push_back(i);
    step_rows->groups.push_back(int(step_rows->by_adapter.size()));
  }
}

void Program::reduce_for_adapters(const Value& x, const std::vector<Projection>& projections) {
  const Rows& step_rows = *x.rows;
  if (step_rows.by_adapter.empty())
    return;
  reduced_.resize(std::max(reduced_.size(), reduced_at(x, projections.size(), 0)));
  const int count = int(projections.size());
  pool_.run(int(step_rows.groups.size() - 1) * count, [&](int task, int) {
    const int index = task % count;
    const int adapter_target = projections[index].adapter_target;
    const std::span group(step_rows.by_adapter.begin() + step_rows.groups[task / count],
                          step_rows.by_adapter.begin() + step_rows.groups[task / count + 1]);
    if (adapter_target < 0)
      return;
    const LowRank& change = (*step_rows.adapters[group[0]])[adapter_target];
    std::vector<const float*> inputs;
    std::vector<float*> outputs;
    for (const int row : group) {
      inputs.push_back(x.row(row));
      outputs.push_back(reduced_.data() + reduced_at(x, index, row));
    }
    kernels_.reduce(change.down.data(), change.rank, x.width, inputs.data(), int(group.size()), outputs.data());
  });
}

void Program::add_adapted(const Value& x, const Projection& projection, size_t index, int panel, int first, int count,
                          float* sums) const {
  if (x.rows->by_adapter.empty() || projection.adapter_target < 0)
    return;
  for (int row = first; row < first + count; row++, sums += kPanel) {
    if (!x.rows->adapters[row])
      continue;
    if (const LowRank& change = (*x.rows->adapters[row])[projection.adapter_target]; change.rank)
      kernels_.expand(change.up.data() + size_t(panel) * change.rank * kPanel, change.rank,
                      reduced_.data() + reduced_at(x, index, row), sums);
  }
}

}  // namespace qm
