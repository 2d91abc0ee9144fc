// Where the ranks of one replica exchange floats.
//
// Each rank writes its part to a slot, and all sum the slots in rank order, so logits are bit-identical at one rank
// count. On one machine the slots are shared memory. Across machines, a `torch.distributed` all-gather fills them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>

namespace qm {

// The memory is a header, then two sets of a slot for each rank. Exchanges use the sets in turn, so a rank may write
// its next slot while a slower one still reads the last, and one barrier is enough.
class Communicator {
 public:
  static constexpr size_t kHeaderFloats = 1024;
  // For ranks that share no memory: fills the first `count` floats of every other rank's slot in a set.
  using Transfer = std::function<void(int set, size_t count)>;

  // Without `transfer`, every rank has mapped the same memory, which began as zeros.
  Communicator(int rank, int ranks, std::span<float> memory, Transfer transfer);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t capacity() const { return capacity_; }

  // Gives this rank's floats, and waits for the others'. None has more than `most`.
  void exchange(std::span<const float> contribution, size_t most);
  // After an exchange.
  int set() const { return exchanges_ % 2; }
  const float* from(int rank) const { return slot(rank); }
  // Makes every wait throw, now and later.
  void abort();

 private:
  struct Header {
    std::atomic<uint32_t> arrivals, sleepers, aborted;
  };

  float* slot(int rank) const { return slots_ + size_t(set() * ranks_ + rank) * capacity_; }
  void barrier();

  const int rank_, ranks_;
  size_t capacity_;
  Header* header_;
  float* slots_;
  Transfer transfer_;
  uint32_t exchanges_ = 0;
};

}  // namespace qm
