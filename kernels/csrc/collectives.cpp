// The ops that join the results of a replica's ranks. Every rank ends with the same bits.
#include <numeric>

#include "program.h"

namespace qm {

Program::Id Program::reduce(Id id, Link& link) {
  const Value &x = read(id), &out = create(x.width, x.rows);
  require(size_t(limits_.tokens) * x.width <= link.capacity(), "a value is larger than the link");
  return record([this, &x, &out, &link] {
    const size_t count = size_t(rows(x)) * x.width;
    if (!count) return;
    link.exchange({x.row(0), count}, count);
    for (size_t at = 0; at < count; at += x.width) {
      float* sum = out.row(0) + at;
      std::copy_n(link.from(0) + at, x.width, sum);
      for (int rank = 1; rank < link.ranks(); rank++) kernels_.add(sum, link.from(rank) + at, x.width, sum);
    }
  });
}

Program::Id Program::concatenate(Id id, std::vector<int32_t> widths, Link& link) {
  const Value& x = read(id);
  require(widths.size() == size_t(link.ranks()) && widths[link.rank()] == x.width && std::ranges::min(widths) > 0,
          "the widths do not fit the ranks");
  const size_t widest = std::ranges::max(widths), total = std::accumulate(widths.begin(), widths.end(), size_t(0));
  require(limits_.tokens * widest <= link.capacity(), "a value is larger than the link");
  const Value& out = create(int(std::min<size_t>(total, kMaxExtent + 1)), x.rows);
  return record([&x, &out, &link, widest, widths = std::move(widths)] {
    const size_t count = rows(x);
    if (!count) return;
    link.exchange({x.row(0), count * x.width}, count * widest);
    float* to = out.row(0);
    for (size_t row = 0; row < count; row++)
      for (int rank = 0; rank < link.ranks(); rank++)
        to = std::copy_n(link.from(rank) + row * widths[rank], widths[rank], to);
  });
}

}  // namespace qm
