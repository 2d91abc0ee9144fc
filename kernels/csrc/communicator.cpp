#include "communicator.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "boundary.h"
#include "spin.h"

namespace qm {

Communicator::Communicator(int rank, int ranks, std::span<float> memory, Transfer transfer)
    : rank_(rank), ranks_(ranks), transfer_(std::move(transfer)) {
  require(rank >= 0 && rank < ranks && ranks <= 1024, "a rank is out of range");
  require(memory.size() > kHeaderFloats, "a communicator's memory is too small");
  capacity_ = (memory.size() - kHeaderFloats) / (2 * size_t(ranks));
  header_ = reinterpret_cast<Header*>(memory.data());
  slots_ = memory.data() + kHeaderFloats;
}

void Communicator::exchange(std::span<const float> contribution, size_t most) {
  require(contribution.size() <= most && most <= capacity_, "an exchange is larger than the communicator");
  exchanges_++;
  std::ranges::copy(contribution, slot(rank_));
  transfer_ ? transfer_(set(), most) : barrier();
}

void Communicator::barrier() {
  Header& header = *header_;
  const uint32_t all = exchanges_ * ranks_;  // This count wraps around, as that of the arrivals does.
  const auto done = [&](uint32_t arrivals) { return int32_t(arrivals - all) >= 0 || header.aborted; };
  if (++header.arrivals == all && header.sleepers)
    syscall(SYS_futex, &header.arrivals, FUTEX_WAKE, INT_MAX, 0, 0, 0);
  if (!spin_until([&] { return done(header.arrivals); })) {
    header.sleepers++;
    for (uint32_t seen; !done(seen = header.arrivals);)
      syscall(SYS_futex, &header.arrivals, FUTEX_WAIT, seen, 0, 0, 0);
    header.sleepers--;
  }
  if (header.aborted)
    throw std::runtime_error("another rank has stopped");
}

void Communicator::abort() {
  header_->aborted = 1;
  header_->arrivals++;  // The count changes, so that no rank goes to sleep on the old one.
  syscall(SYS_futex, &header_->arrivals, FUTEX_WAKE, INT_MAX, 0, 0, 0);
}

}  // namespace qm
