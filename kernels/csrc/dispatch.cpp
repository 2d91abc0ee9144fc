// Chooses among the instruction sets that CMakeLists.txt has compiled, by the conditions that it gives for them.
#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#define HAS(feature) __builtin_cpu_supports(#feature)
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define HAS(feature) (getauxval(AT_HWCAP) & HWCAP_##feature)
#endif

namespace qm {

#define QM_SET(isa, name, condition) extern const Kernels isa##_kernels;
#include "instruction_sets.inc"
#undef QM_SET

namespace {

#if defined(__x86_64__)
// For the features of leaf 7, subleaf 1, which older compilers cannot ask about by name.
bool has_newer(int bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}
#endif

std::vector<std::pair<std::string, const Kernels*>> usable() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#define QM_SET(isa, name, condition) \
  if (condition) sets.emplace_back(name, &isa##_kernels);
#include "instruction_sets.inc"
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
