// Chooses kernels by what the processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace qm {

// Fastest first.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace qm
