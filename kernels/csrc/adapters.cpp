// Low-rank adapters: which rows of a step have which, and what they add to a product.
#include "program.h"

namespace qm {

int Program::site(const std::string& name, const Matrix& matrix, Id x) {
  require(outputs_.empty(), "the program is finished");
  const int width = read(x).width;
  const Site& found = sites_.try_emplace(name, Site{int(sites_.size()), matrix.rows, width}).first->second;
  require(found.height == matrix.rows && found.width == width, "two matrices have one name");
  return found.index;
}

void Program::add_adapter(int number, const std::map<std::string, LowRank>& by_name) {
  const std::lock_guard lock(pool_.mutex);
  require(!outputs_.empty() && number >= 1 && !adapters_.contains(number), "this adapter cannot be added now");
  Adapter adapter(sites_.size());
  for (const auto& [name, change] : by_name) {
    const auto found = sites_.find(name);
    require(found != sites_.end(), "an adapter names a matrix that it cannot change");
    const auto& [index, height, width] = found->second;
    const size_t rank = change.rank, panels = ceil_div(height, kPanel);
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
  for (Rows* own : {&every_, &selected_}) {
    *own = {own->count, {}, {}, {}};
    if (batch.adapters.empty()) continue;
    for (int row = 0; row < own->count; row++) {
      const int number = batch.adapters[own == &every_ ? row : batch.selected[row]];
      require(!number || adapters_.contains(number), "a batch names an adapter that was not added");
      own->adapters.push_back(number ? &adapters_[number] : nullptr);
      if (number) own->by_adapter.push_back(row);
    }
    const auto adapter_of = [own](int row) { return own->adapters[row]; };
    std::ranges::stable_sort(own->by_adapter, {}, adapter_of);
    for (int i = 0; i < int(own->by_adapter.size()); i++)
      if (!i || i - own->groups.back() == kGroupRows ||
          adapter_of(own->by_adapter[i]) != adapter_of(own->by_adapter[i - 1]))
        own->groups.push_back(i);
    own->groups.push_back(int(own->by_adapter.size()));
  }
}

void Program::reduce_for_adapters(const Value& x, const std::vector<Projection>& projections) {
  const Rows& own = *x.rows;
  if (own.by_adapter.empty()) return;
  reduced_.resize(std::max(reduced_.size(), reduced_at(x, projections.size(), 0)));
  const int count = int(projections.size());
  pool_.run(int(own.groups.size() - 1) * count, [&](int task, int) {
    const int index = task % count, site = projections[index].site;
    const std::span group(own.by_adapter.begin() + own.groups[task / count],
                          own.by_adapter.begin() + own.groups[task / count + 1]);
    if (site < 0) return;
    const LowRank& change = (*own.adapters[group[0]])[site];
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
  if (x.rows->by_adapter.empty() || projection.site < 0) return;
  for (int row = first; row < first + count; row++, sums += kPanel) {
    if (!x.rows->adapters[row]) continue;
    if (const LowRank& change = (*x.rows->adapters[row])[projection.site]; change.rank)
      kernels_.expand(change.up.data() + size_t(panel) * change.rank * kPanel, change.rank,
                      reduced_.data() + reduced_at(x, index, row), sums);
  }
}

}  // namespace qm
