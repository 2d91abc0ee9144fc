// Persistent threads that share out a range of tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace qm {

// Each thread starts on a range of its own, so that they do not contend for one counter, and then takes what others
// have left. The caller works too, and waits for tasks rather than for threads: one that the system has not scheduled
// holds nothing up. A thread with nothing to do spins briefly, then sleeps.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int threads() const { return threads_; }
  int most_threads() const { return most_; }

  // Any thread may ask for another size, and the next `resize` grants it.
  void want(int threads);
  void resize();

  // Whether any task has ended since the last call. Any thread may ask, to tell a long step from a stuck one.
  bool take_progress() { return progressed_.exchange(false); }

  std::mutex mutex;  // The caller of `run` holds it.

  // For a model of machines with more cores: while it is set, the caller runs every task, and times it.
  std::optional<std::vector<std::vector<double>>> trace;  // [loop, task], in seconds

  // Calls work(task, thread) for each task in [0, tasks), and returns when all are done. `work` must not throw.
  template <class Work>
  void run(int tasks, const Work& work) {
    const auto noted = [&](int task, int thread) {
      work(task, thread);
      // Written only after it was taken, so that the threads keep sharing its cache line.
      if (!progressed_.load(std::memory_order_relaxed))
        progressed_ = true;
    };
    const auto call = [](const void* erased, int begin, int end, int thread) {
      for (int task = begin; task < end; task++)
        (*static_cast<decltype(&noted)>(erased))(task, thread);
    };
    if (trace)
      return time(tasks, call, &noted);
    if (tasks <= 1 || threads_ == 1)
      return call(&noted, 0, tasks, 0);
    share(tasks, call, &noted);
  }

 private:
  using Call = void (*)(const void* work, int begin, int end, int thread);

  // A place to wait for a condition that is held in atomics.
  class Signal {
   public:
    template <class Ready>
    void wait(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable woken_;
  };

  // One thread's unclaimed tasks: the first in the low half, the end in the high half.
  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};
  };

  void share(int tasks, Call call, const void* work);
  void take_tasks(int thread);
  int drain(int owner, int thread);
  void time(int tasks, Call call, const void* work);
  void stop();

  const int most_;
  int threads_ = 1;
  std::atomic<int> wanted_;
  std::atomic<bool> progressed_{false};
  std::vector<Range> ranges_;
  alignas(64) std::atomic<uint64_t> posts_{0};
  // Read only after a claim, which keeps them from changing.
  Call call_ = nullptr;
  const void* work_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<bool> stopping_{false};
  Signal posted_, finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace qm
