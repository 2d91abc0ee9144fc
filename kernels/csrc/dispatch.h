// Chooses kernels by what the processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace qm {

// The fastest that this processor can run, even if it was not compiled.
std::string best_instruction_set();
// Those that were compiled and that this processor can run, fastest first.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace qm
