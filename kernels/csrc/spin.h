// The first, busy part of a wait.
#pragma once

#include <chrono>
#include <thread>

namespace qm {

// Longer than the gaps within a step, and short enough to leave the core to others between steps.
constexpr std::chrono::microseconds kSpin{200};

// False if it is time to sleep instead.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 256; i++) {
      if (ready())
        return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();  // The thread that this one waits for may need this core.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace qm
