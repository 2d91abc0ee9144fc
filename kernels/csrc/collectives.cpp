// The ops that join the results of a replica's ranks. Every rank ends with the same bits.
#include <numeric>

#include "program.h"

namespace qm {

Program::Id Program::all_reduce(Id id, Communicator& comm) {
  const Value& x = read(id);
  const Value& out = create(x.width, x.rows);
  require(size_t(limits_.tokens) * x.width <= comm.capacity(), "a value is larger than the communicator");
  return record([this, &x, &out, &comm] {
    const size_t count = size_t(rows(x)) * x.width;
    if (!count)
      return;
    comm.exchange({x.row(0), count}, count);
    for (size_t at = 0; at < count; at += x.width) {
      float* sum = out.row(0) + at;
      std::copy_n(comm.from(0) + at, x.width, sum);
      for (int rank = 1; rank < comm.ranks(); rank++)
        kernels_.add(sum, comm.from(rank) + at, x.width, sum);
    }
  });
}

Program::Id Program::all_gather(Id id, std::vector<int32_t> widths, Communicator& comm) {
  const Value& x = read(id);
  require(widths.size() == size_t(comm.ranks()) && widths[comm.rank()] == x.width && std::ranges::min(widths) > 0,
          "the widths do not fit the ranks");
  const size_t widest = std::ranges::max(widths);
  const size_t total = std::accumulate(widths.begin(), widths.end(), size_t(0));
  require(limits_.tokens * widest <= comm.capacity(), "a value is larger than the communicator");
  const Value& out = create(int(std::min<size_t>(total, kMaxExtent + 1)), x.rows);
  return record([&x, &out, &comm, widest, widths = std::move(widths)] {
    const size_t count = rows(x);
    if (!count)
      return;
    comm.exchange({x.row(0), count * x.width}, count * widest);
    float* to = out.row(0);
    for (size_t row = 0; row < count; row++)
      for (int rank = 0; rank < comm.ranks(); rank++)
        to = std::copy_n(comm.from(rank) + row * widths[rank], widths[rank], to);
  });
}

}  // namespace qm
