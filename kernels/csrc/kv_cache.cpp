// The KV cache's memory.
#include <sys/mman.h>
#include <unistd.h>

#include "program.h"

namespace qm {
namespace {

// Gives back the system's pages that lie wholly in the range.
void discard(uint8_t* begin, uint8_t* end) {
  const uintptr_t size = sysconf(_SC_PAGESIZE);
  const uintptr_t from = (uintptr_t(begin) + size - 1) / size * size;
  const uintptr_t to = uintptr_t(end) / size * size;
  if (from < to)
    madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
}

}  // namespace

void CacheMemory::add_region(uint8_t* data, size_t part_bytes) {
  regions_.push_back({data, part_bytes});
  item_bytes_ += part_bytes;
}

void CacheMemory::read(int item, std::span<uint8_t> bytes) const {
  require(item >= 0 && item < items_ && bytes.size() == item_bytes_, "a page or its size is out of range");
  uint8_t* to = bytes.data();
  for (const auto& [data, part_bytes] : regions_)
    to = std::copy_n(data + part_bytes * item, part_bytes, to);
}

void CacheMemory::write(int item, std::span<const uint8_t> bytes) const {
  require(item >= 0 && item < items_ && bytes.size() == item_bytes_, "a page or its size is out of range");
  const uint8_t* from = bytes.data();
  for (const auto& [data, part_bytes] : regions_) {
    std::copy_n(from, part_bytes, data + part_bytes * item);
    from += part_bytes;
  }
}

void CacheMemory::discard_from(int item) const {
  for (const auto& [data, part_bytes] : regions_)
    discard(data + part_bytes * item, data + part_bytes * items_);
}

int Program::kv_cache(int heads, int head_size, int window, int group, int slab_id) {
  require(outputs_.empty(), "the program is finished");
  require(heads >= 1 && head_size >= 1 && heads <= kMaxExtent / head_size, "a cache's shape is out of range");
  require(window >= 0, "a window cannot be negative");
  Slab& slab = slabs_[slab_id];
  if (slab.heads.empty()) {
    // Head by head, so that a sequence whose pages are consecutive is read as one stream.
    const bool is_paired = limits_.kv_type == Type::kInt16;
    const size_t scales = is_paired || limits_.kv_type == Type::kInt8 ? kPage * sizeof(float) : 0;
    const size_t key_page =
        size_t(head_size + (is_paired ? head_size % 2 : 0)) * kPage * size_of(limits_.kv_type) + scales;
    const size_t value_page = size_t(ceil_div(head_size, kTile)) * kTile * kPage * size_of(limits_.kv_type) + scales;
    uint8_t* at = memory_.emplace_back((key_page + value_page) * limits_.pages * heads).data();
    for (int head = 0; head < heads; head++, at += (key_page + value_page) * limits_.pages) {
      uint8_t* values = at + key_page * limits_.pages;
      slab.heads.push_back({limits_.kv_type, head_size, at, values, key_page, value_page});
      pages_.add_region(at, key_page);
      pages_.add_region(values, value_page);
    }
  }
  require(slab.heads.size() == size_t(heads) && slab.heads[0].head_size == head_size,
          "the caches of one slab have different shapes");
  require(slab.groups.insert(group).second, "two caches of one group share a slab");

  int& widest = batch_limits_.windows[group];
  widest = std::max(widest, window ? window : kMaxExtent);
  caches_.push_back({&slab, group, window});
  return int(caches_.size()) - 1;
}

void Program::share_caches(const Program& owner) {
  require(slabs_.empty() && outputs_.empty(), "the program already has caches, or is finished");
  require(limits_.pages == owner.limits_.pages && limits_.kv_type == owner.limits_.kv_type,
          "programs that share caches need the same pages");
  for (const auto& [id, slab] : owner.slabs_)
    slabs_[id].heads = slab.heads;
}

void Program::trim_cache(int first_page, int first_slot) {
  const std::lock_guard lock(pool_.mutex);
  require(first_page >= 0 && first_page <= limits_.pages, "a page is out of range");
  require(first_slot >= 0 && first_slot <= limits_.state_slots, "a state slot is out of range");
  pages_.discard_from(first_page);
  state_slots_.discard_from(first_slot);
}

}  // namespace qm
