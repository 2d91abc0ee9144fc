// Asks the processor for its features. CMakeLists.txt writes each instruction set's condition in these terms.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#define HAS(feature) __builtin_cpu_supports(#feature)

// For the features of leaf 7, subleaf 1, which older compilers cannot ask about by name.
inline bool has_newer(int bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}

// Linux gives a process the tile registers only when it asks.
inline bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned a, b, c, d;
  const bool has_tiles_of_bytes = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3;
  return has_tiles_of_bytes && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define HAS(feature) (getauxval(AT_HWCAP) & HWCAP_##feature)
#endif
