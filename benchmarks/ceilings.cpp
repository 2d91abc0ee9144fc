// What the processor can do at best, for the datasheet. It is compiled like the kernels, over one instruction set.
#include "math/vector.h"

using namespace qm;

// Reads four streams with prefetching, which is the fastest way found.
extern "C" int read_memory(const uint8_t* data, size_t bytes) {
  constexpr size_t kStreams = 4, kAhead = 1024;
  const size_t length = (bytes / kStreams - 2 * kAhead) / kLine * kLine;
  I total = {};
  for (size_t at = 0; at < length; at += kLine)
    QM_UNROLL for (size_t stream = 0; stream < kStreams; stream++) {
      const uint8_t* line = data + stream * length + at;
      prefetch(line + kAhead, 1);
      QM_UNROLL for (size_t part = 0; part < kLine; part += sizeof(I)) total += read<I>(line + part);
    }
  return fold(total, plus);
}

// Makes that many products of 4-bit codes and bytes, in registers, with no scales.
extern "C" int multiply_bytes(const uint8_t* data, size_t products) {
  using Product = Dot<4, false, true>;
  constexpr int kSums = 12;
  I sums[kSums] = {}, x = read<I>(data), total = {};
  const U codes = read<U>(data + kLine);
  for (size_t done = 0; done < products; done += kSums * sizeof(I))
    QM_UNROLL for (I& sum : sums) {
#ifdef __x86_64__
      asm volatile("" : "+v"(x));  // or the product would be computed once
#else
      asm volatile("" : "+w"(x));
#endif
      sum = Product::next(sum, codes, x);
    }
  for (I sum : sums) total += sum;
  return fold(total, plus);
}
