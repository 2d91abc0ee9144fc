// A program's values, their memory, and its step. The ops themselves are in other files.
#include "program.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace qm {

Memory::Memory(size_t bytes) : bytes_(bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED)
    throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  // With huge pages, the first token would cost 2 MB in every head of every layer.
  madvise(mapped, bytes, MADV_NOHUGEPAGE);
#endif
  data_ = static_cast<uint8_t*>(mapped);
}

Memory::~Memory() { munmap(data_, bytes_); }

Program::Program(const Kernels& kernels, Pool& pool, Limits limits)
    : kernels_(kernels),
      limits_(limits),
      batch_limits_{limits.tokens, limits.pages, kMaxExtent, {}, {}, {}},
      pool_(pool) {
  require(limits.tokens >= 1 && limits.tokens <= kMaxExtent, "the number of tokens in a step is out of range");
  require(limits.pages >= 1 && limits.pages <= kMaxExtent / kPage, "the number of pages is out of range");
  require(limits.state_slots >= 1 && limits.state_slots <= 1 << 16, "the number of state slots is out of range");
  require(size_of(limits.kv_type) > 1 || limits.kv_type == Type::kInt8, "the KV cache holds floats, int16 or int8");
  need_scratch(size_t(limits.tokens) * 2 * kPanel);  // A gated product holds the sums of two panels.
}

const Program::Value& Program::read(Id id, bool may_be_quantized) {
  require(id >= 0 && size_t(id) < values_.size(), "no such value");
  Value& value = values_[id];
  require(may_be_quantized || !value.quantized, "only a product can read a quantized value");
  value.last_read = ops_.size();
  return value;
}

const Program::Value& Program::create(int width, const Rows* rows, bool quantized) {
  require(outputs_.empty(), "the program is finished");
  require(width >= 1 && width <= kMaxExtent, "a value's width is out of range");
  return values_.emplace_back(Value{width, rows, quantized, ops_.size(), ops_.size()});
}

Program::Id Program::record(std::function<void()> op) {
  ops_.push_back(std::move(op));
  return Id(values_.size()) - 1;
}

void Program::finish(const std::map<std::string, Id>& outputs) {
  require(outputs_.empty(), "the program is finished");
  require(!outputs.empty(), "a program has at least one output");
  std::set<const Value*> given;  // The caller provides the outputs' memory.
  for (const auto& [name, id] : outputs) {
    read(id);
    require(given.insert(&values_[id]).second, "two outputs are one value");
  }
  for (const auto& [name, id] : outputs)
    outputs_[name] = &values_[id];
  for (int thread = 0; thread < pool_.most_threads(); thread++)
    scratch_.emplace_back(scratch_floats_ * sizeof(float));

  std::multimap<size_t, const Value*> occupants;  // The value that last used each allocation, by its size.
  for (Value& value : values_) {
    if (given.contains(&value))
      continue;
    const size_t row =
        value.quantized ? ceil_div(value.width, kChunk) * sizeof(QuantizedChunk) : value.width * sizeof(float);
    const size_t bytes = row * limits_.tokens;
    auto [place, end] = occupants.equal_range(bytes);
    place = std::find_if(place, end, [&](const auto& held) { return held.second->last_read < value.born; });
    if (place == end) {
      value.data = memory_.emplace_back(bytes).data();
      occupants.emplace(bytes, &value);
    } else {
      value.data = std::exchange(place->second, &value)->data;
    }
  }
}

std::map<std::string, std::pair<std::string, int>> Program::output_shapes() const {
  std::map<std::string, std::pair<std::string, int>> shapes;
  for (const auto& [name, value] : outputs_)
    shapes[name] = {value->rows == &every_ ? "tokens" : "selected", value->width};
  return shapes;
}

void Program::run(NamedArrays arrays, const std::map<std::string, std::span<float>>& outputs) {
  const std::lock_guard lock(pool_.mutex);
  require(!outputs_.empty(), "the program is not finished");
  const Batch batch(std::move(arrays), batch_limits_);
  every_.count = int(batch.tokens.size());
  selected_.count = int(batch.selected.size());
  assign_adapters(batch);
  for (const auto& [name, value] : outputs_) {
    const auto found = outputs.find(name);
    require(found != outputs.end() && found->second.size() == size_t(rows(*value)) * value->width,
            "an output is missing, or has the wrong size");
    value->data = reinterpret_cast<uint8_t*>(found->second.data());
  }
  batch_ = &batch;
  pool_.resize();
  for (const auto& op : ops_)
    op();
}

}  // namespace qm
