// Asks the processor for its features. CMakeLists.txt writes each instruction set's condition in these terms.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#define HAS(feature) __builtin_cpu_supports(#feature)

// For the features of leaf 7, subleaf 1, which older compilers cannot ask about by name.
inline bool has_newer(int bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define HAS(feature) (getauxval(AT_HWCAP) & HWCAP_##feature)
#endif
