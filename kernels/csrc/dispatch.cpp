// Chooses among the instruction sets that CMakeLists.txt has compiled, by the conditions that it gives for them.
#include "dispatch.h"

#include <stdexcept>

#include "processor.h"

namespace qm {

#define QM_SET(isa, name, condition) extern const Kernels isa##_kernels;
#define QM_UNBUILT_SET(name, condition)
#include "instruction_sets.inc"
#undef QM_SET
#undef QM_UNBUILT_SET

namespace {

// What this processor can run, fastest first. A set that was not compiled has no kernels.
std::vector<std::pair<std::string, const Kernels*>> runnable() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#define QM_SET(isa, name, condition) \
  if (condition)                     \
    sets.emplace_back(name, &isa##_kernels);
#define QM_UNBUILT_SET(name, condition) \
  if (condition)                        \
    sets.emplace_back(name, nullptr);
#include "instruction_sets.inc"
  return sets;
}

}  // namespace

std::string best_instruction_set() { return runnable().front().first; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : runnable())
    if (kernels)
      names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : runnable())
    if (kernels && name == instruction_set)
      return *kernels;
  throw std::invalid_argument("this processor cannot run " + instruction_set + ", or it was not compiled");
}

}  // namespace qm
