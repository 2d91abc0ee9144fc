// A program's values, their memory, and the checks on each batch. The ops themselves are in other files.
#include "program.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace qm {
namespace {

constexpr int kRunTokens = 48;  // whole passes of kMaxQueries, and whole pages

// Sequences may share the pages that they only read. Their threads would race over any other.
void check_sharing(const std::vector<Batch::Sequence>& sequences) {
  std::map<int32_t, const int32_t*> written;  // with the place where each page is listed
  for (const auto& [position, tokens, pages] : sequences)
    for (int i = position / kPage; i < ceil_div(position + tokens, kPage); i++) written[pages[i]] = &pages[i];
  for (const auto& [position, tokens, pages] : sequences)
    for (const int32_t& page : std::span(pages).first(ceil_div(position + tokens, kPage))) {
      const auto found = written.find(page);
      require(found == written.end() || found->second == &page, "a page that the step writes is listed twice");
    }
}

// Only the system's pages that lie wholly in the range.
void discard(uint8_t* begin, uint8_t* end) {
  const uintptr_t size = sysconf(_SC_PAGESIZE);
  const uintptr_t from = (uintptr_t(begin) + size - 1) / size * size, to = uintptr_t(end) / size * size;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
}

}  // namespace

Memory::Memory(size_t bytes) : bytes_(bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  madvise(mapped, bytes, MADV_NOHUGEPAGE);  // or the first token would cost 2 MB in every head of every layer
#endif
  data_ = static_cast<uint8_t*>(mapped);
}

Memory::~Memory() { munmap(data_, bytes_); }

Program::Program(const Kernels& kernels, Pool& pool, Limits limits) : kernels_(kernels), limits_(limits), pool_(pool) {
  require(limits.tokens >= 1 && limits.tokens <= kMaxExtent, "the number of tokens in a step is out of range");
  require(limits.pages >= 1 && limits.pages <= kMaxExtent / kPage, "the number of pages is out of range");
  require(size_of(limits.kv_type) > 1 || limits.kv_type == Type::kInt8, "the KV cache holds floats or int8");
  // Room for the sums of two panels, or for the attention scores of the longest sequence.
  const size_t floats = std::max(size_t(limits.tokens) * 2 * kPanel, size_t(limits.pages) * kPage * kMaxQueries);
  for (int thread = 0; thread < pool.most_threads(); thread++) scratch_.emplace_back(floats * sizeof(float));
}

const Program::Value& Program::read(Id id, bool may_be_quantized) {
  require(id >= 0 && size_t(id) < values_.size(), "no such value");
  Value& value = values_[id];
  require(may_be_quantized || !value.quantized, "only a product can read a quantized value");
  value.last_read = ops_.size();
  return value;
}

const Program::Value& Program::create(int width, const Rows* rows, bool quantized) {
  require(!result_, "the program is finished");
  require(width >= 1 && width <= kMaxExtent, "a value's width is out of range");
  return values_.emplace_back(Value{width, rows, quantized, ops_.size(), ops_.size()});
}

Program::Id Program::record(std::function<void()> op) {
  ops_.push_back(std::move(op));
  return Id(values_.size()) - 1;
}

void Program::finish(Id result) {
  require(!result_, "the program is finished");
  require(read(result).rows == &selected_, "the result has a row for each selected token");
  result_ = &values_[result];
  std::multimap<size_t, const Value*> occupants;  // of each allocation, by its size
  for (Value& value : values_) {
    if (&value == result_) continue;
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

int Program::result_width() const {
  require(result_, "the program is not finished");
  return result_->width;
}

void Program::begin(Batch batch) {
  const int tokens = int(batch.tokens.size());
  const auto all_below = [](const std::vector<int32_t>& indexes, int limit) {
    return std::ranges::all_of(indexes, [&](int32_t index) { return index >= 0 && index < limit; });
  };
  require(tokens >= 1 && batch.tokens.size() <= size_t(limits_.tokens), "a step has too many tokens, or none");
  require(all_below(batch.tokens, vocabulary_), "a token id is out of range");
  require(batch.selected.size() <= batch.tokens.size() && all_below(batch.selected, tokens),
          "a selected row is out of range");
  require(batch.input.size() == size_t(tokens) * input_width_, "the input has the wrong size");
  batch_ = std::move(batch);
  every_.count = tokens;
  selected_.count = int(batch_.selected.size());
  positions_.clear();
  runs_.clear();
  for (const Batch::Sequence& sequence : batch_.sequences) {
    const int row = int(positions_.size());
    require(sequence.tokens >= 1 && sequence.tokens <= tokens - row, "the sequences do not add up to the tokens");
    require(sequence.pages.size() <= size_t(limits_.pages) && all_below(sequence.pages, limits_.pages),
            "a page is out of range");
    require(sequence.position >= 0 && sequence.position <= int(sequence.pages.size()) * kPage - sequence.tokens,
            "a sequence has too few pages");
    for (int i = 0; i < sequence.tokens; i++) positions_.push_back(sequence.position + i);
    for (int i = 0; i < sequence.tokens; i += kRunTokens)
      runs_.push_back({&sequence, row + i, sequence.position + i, std::min(kRunTokens, sequence.tokens - i)});
  }
  require(int(positions_.size()) == tokens, "the sequences do not add up to the tokens");
  check_sharing(batch_.sequences);
}

void Program::run(Batch batch, std::span<float> result) {
  const std::lock_guard lock(pool_.mutex);
  require(result.size() == batch.selected.size() * result_width(), "the result has the wrong size");
  begin(std::move(batch));
  pool_.resize();
  result_->data = reinterpret_cast<uint8_t*>(result.data());
  for (const auto& op : ops_) op();
}

void Program::trim_cache(int first_page) {
  const std::lock_guard lock(pool_.mutex);
  require(first_page >= 0 && first_page <= limits_.pages, "a page is out of range");
  for (const HeadCache& cache : caches_) {
    discard(cache.keys + cache.key_page_bytes * first_page, cache.keys + cache.key_page_bytes * limits_.pages);
    discard(cache.values + cache.value_page_bytes * first_page, cache.values + cache.value_page_bytes * limits_.pages);
  }
}

}  // namespace qm
