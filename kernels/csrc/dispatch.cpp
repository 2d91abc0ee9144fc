#include "dispatch.h"

#include <stdexcept>

#ifdef QM_HAS_AVX2
#include <cpuid.h>
#endif
#ifdef QM_HAS_NEON
#include <sys/auxv.h>
#endif

namespace qm {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, neon_kernels;
extern const Kernels avx_vnni_emulated_kernels, avx512_emulated_kernels;

namespace {

std::vector<std::pair<std::string, const Kernels*>> usable() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#ifdef QM_HAS_AVX2
  // Every processor with these two also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    sets.emplace_back("avx512", &avx512_kernels);
  if (unsigned a, b, c, d; avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4)
    sets.emplace_back("avx-vnni", &avx_vnni_kernels);
  if (avx2) sets.emplace_back("avx2", &avx2_kernels);
#endif
#ifdef QM_HAS_NEON
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("neon", &neon_kernels);
#endif
  sets.emplace_back("portable", &portable_kernels);
#ifdef QM_HAS_AVX512_EMULATED
  if (avx2) sets.emplace_back("avx512-emulated", &avx512_emulated_kernels);
  if (avx2) sets.emplace_back("avx-vnni-emulated", &avx_vnni_emulated_kernels);
#endif
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : usable())
    if (name == instruction_set) return *kernels;
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

}  // namespace qm
