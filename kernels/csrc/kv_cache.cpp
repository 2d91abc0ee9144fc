// The KV cache's memory, and attention over it.
#include <sys/mman.h>
#include <unistd.h>

#include "program.h"

namespace qm {
namespace {

// Gives back the system's pages that lie wholly in the range.
void discard(uint8_t* begin, uint8_t* end) {
  const uintptr_t size = sysconf(_SC_PAGESIZE);
  const uintptr_t from = (uintptr_t(begin) + size - 1) / size * size, to = uintptr_t(end) / size * size;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
}

}  // namespace

int Program::kv_cache(int heads, int head_size, int window, int group, int slab_id) {
  require(outputs_.empty(), "the program is finished");
  require(heads >= 1 && head_size >= 1 && heads <= kMaxExtent / head_size, "a cache's shape is out of range");
  require(window >= 0, "a window cannot be negative");
  Slab& slab = slabs_[slab_id];
  if (slab.heads.empty()) {
    // Head by head, so that a sequence whose pages are consecutive is read as one stream.
    const size_t scales = limits_.kv_type == Type::kInt8 ? kPage * sizeof(float) : 0;
    const size_t key_page = size_t(head_size) * kPage * size_of(limits_.kv_type) + scales;
    const size_t value_page = size_t(ceil_div(head_size, kTile)) * kTile * kPage * size_of(limits_.kv_type) + scales;
    uint8_t* at = memory_.emplace_back((key_page + value_page) * limits_.pages * heads).data();
    for (int head = 0; head < heads; head++, at += (key_page + value_page) * limits_.pages)
      slab.heads.push_back({limits_.kv_type, head_size, at, at + key_page * limits_.pages, key_page, value_page});
  }
  require(slab.heads.size() == size_t(heads) && slab.heads[0].head_size == head_size,
          "the caches of one slab have different shapes");
  require(slab.groups.insert(group).second, "two caches of one group share a slab");

  int& widest = batch_limits_.windows[group];
  widest = std::max(widest, window ? window : kMaxExtent);
  need_scratch(size_t(limits_.pages) * kPage * kMaxQueries);  // the scores of the longest sequence
  caches_.push_back({&slab, group, window});
  return int(caches_.size()) - 1;
}

Program::KvCache Program::cache_for(int handle, const Value& q, const Scoring& scoring) const {
  require(handle >= 0 && size_t(handle) < caches_.size(), "no such cache");
  const std::vector<HeadCache>& heads = caches_[handle].slab->heads;
  require(q.width % (heads.size() * heads[0].head_size) == 0, "the queries do not fit the cache");
  require(scoring.sinks.empty() || scoring.sinks.size() == size_t(q.width / heads[0].head_size),
          "the sinks do not fit the queries");
  return caches_[handle];
}

int Program::head_parts(const KvCache& cache, const Value& q, int runs) const {
  const int kv_heads = int(cache.slab->heads.size());
  return std::clamp(pool_.threads() / (kv_heads * std::max(runs, 1)), 1,
                    q.width / kv_heads / cache.slab->heads[0].head_size);
}

// Attention depends only on distances, so the kernels count positions from the start of the page table.
void Program::attend(const KvCache& cache, const Scoring& scoring, const Value& q, const Value& out, const Run& run,
                     int head, int part, int parts, int thread) const {
  const HeadCache& own = cache.slab->heads[head];
  const PageTable& table = batch_->tables.at(cache.group)[run.segment];
  const int sharers = q.width / int(cache.slab->heads.size()) / own.head_size;  // the query heads of one KV head
  const int from = sharers * part / parts, first = head * sharers + from,
            position = run.position - table.first_position;
  const Queries some{.in = q.row(run.row) + first * own.head_size,
                     .out = out.row(run.row) + first * own.head_size,
                     .stride = size_t(q.width),
                     .tokens = run.tokens,
                     .heads = sharers * (part + 1) / parts - from,
                     .position = position,
                     .pages = table.pages.data(),
                     .window = cache.window,
                     .scale = scoring.scale,
                     .cap = scoring.cap,
                     .sinks = scoring.sinks.empty() ? nullptr : scoring.sinks.data() + first};
  kernels_.attend(own, some, scratch(thread), size_t(ceil_div(position + run.tokens, kPage)) * kPage);
}

Program::Id Program::attention(Id queries, Id keys, Id values, int handle, Scoring scoring) {
  const Value &q = read(queries), &k = read(keys), &v = read(values);
  const KvCache cache = cache_for(handle, q, scoring);
  const int kv_heads = int(cache.slab->heads.size()), head_size = cache.slab->heads[0].head_size;
  require(q.rows == &every_ && k.rows == &every_ && v.rows == &every_, "attention reads every token");
  require(k.width == kv_heads * head_size && k.width == v.width, "the keys and values do not fit the cache");

  const Value& out = create(q.width, &every_);
  return record([=, this, &q, &k, &v, &out, scoring = std::move(scoring)] {
    const std::vector<PageTable>& tables = batch_->tables.at(cache.group);
    const auto store = [&](const Run& run, int head) {
      const auto& [pages, first_position] = tables[run.segment];
      for (int i = 0, at = run.position - first_position; i < run.tokens; i++, at++)
        kernels_.store_kv(cache.slab->heads[head], pages[at / kPage], at % kPage, k.row(run.row + i) + head * head_size,
                          v.row(run.row + i) + head * head_size);
    };
    const std::vector<Run>& runs = batch_->runs;
    const int count = int(runs.size()), parts = head_parts(cache, q, count);
    // A run that is its segment's only one can store and attend in one go, while the lines are still in its cache.
    const bool alone = parts == 1 && count == batch_->segments;
    if (!alone) pool_.run(kv_heads * count, [&](int task, int) { store(runs[task % count], task / count); });
    pool_.run(kv_heads * count * parts, [&](int task, int thread) {
      const int head = task / count / parts;
      if (alone) store(runs[task % count], head);
      attend(cache, scoring, q, out, runs[task % count], head, task / count % parts, parts, thread);
    });
  });
}

Program::Id Program::attend_selected(Id queries, int handle, Scoring scoring) {
  const Value& q = read(queries);
  const KvCache cache = cache_for(handle, q, scoring);
  require(q.rows == &selected_, "this attention reads the selected tokens");
  const Value& out = create(q.width, &selected_);
  return record([=, this, &q, &out, scoring = std::move(scoring)] {
    const std::vector<Run>& runs = batch_->selected_runs;
    const int count = int(runs.size()), parts = head_parts(cache, q, count);
    pool_.run(int(cache.slab->heads.size()) * count * parts, [&](int task, int thread) {
      attend(cache, scoring, q, out, runs[task % count], task / count / parts, task / count % parts, parts, thread);
    });
  });
}

void Program::trim_cache(int first_page, int first_slot) {
  const std::lock_guard lock(pool_.mutex);
  require(first_page >= 0 && first_page <= limits_.pages, "a page is out of range");
  require(first_slot >= 0 && first_slot <= limits_.state_slots, "a state slot is out of range");
  for (const StateCache& state : states_)
    discard(reinterpret_cast<uint8_t*>(state.slots + state.slot_floats() * first_slot),
            reinterpret_cast<uint8_t*>(state.slots + state.slot_floats() * limits_.state_slots));
  for (const auto& [id, slab] : slabs_)
    for (const HeadCache& head : slab.heads) {
      discard(head.keys + head.key_page_bytes * first_page, head.keys + head.key_page_bytes * limits_.pages);
      discard(head.values + head.value_page_bytes * first_page, head.values + head.value_page_bytes * limits_.pages);
    }
}

}  // namespace qm
