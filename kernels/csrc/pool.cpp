#include "pool.h"

#include <algorithm>

#include "boundary.h"
#include "spin.h"

namespace qm {
namespace {

// A helper thread takes tasks from this many others. The calling thread looks at all.
constexpr int kNeighbours = 4;

uint64_t range_of(int begin, int end) { return uint64_t(end) << 32 | uint32_t(begin); }

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace

template <class Ready>
void Pool::Signal::wait(Ready ready) {
  if (spin_until(ready))
    return;
  std::unique_lock lock(mutex_);
  sleepers_++;
  woken_.wait(lock, ready);
  sleepers_--;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0)
    return;
  {
    std::lock_guard lock(mutex_);
  }  // a sleeper has now either seen the change or begun to wait
  woken_.notify_all();
}

Pool::Pool(int threads) : most_(threads), wanted_(threads) {
  require(threads >= 1 && threads <= 1024, "the number of threads is out of range");
  ranges_ = std::vector<Range>(threads);
}

void Pool::want(int threads) { wanted_ = std::clamp(threads, 1, most_); }

void Pool::resize() {
  const int wanted = wanted_;
  if (wanted == int(helpers_.size()) + 1 && wanted == threads_)
    return;
  stop();
  threads_ = wanted;
  for (int thread = 1; thread < wanted && !trace; thread++)
    helpers_.emplace_back([this, thread] {
      for (uint64_t seen = 0; !stopping_;) {
        posted_.wait([&] { return posts_ != seen || stopping_; });
        seen = posts_;
        take_tasks(thread);
      }
    });
}

void Pool::stop() {
  stopping_ = true;
  posted_.notify();
  for (std::thread& helper : helpers_)
    helper.join();
  helpers_.clear();
  stopping_ = false;
}

void Pool::share(int tasks, Call call, const void* work) {
  call_ = call;
  work_ = work;
  unfinished_ = tasks;
  const auto start = [&](int thread) { return int((int64_t(tasks) * thread + threads_ - 1) / threads_); };
  for (int thread = 0; thread < threads_; thread++)
    ranges_[thread].bounds.store(range_of(start(thread), start(thread + 1)), std::memory_order_release);
  posts_++;
  posted_.notify();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

void Pool::take_tasks(int thread) {
  int done = 0;
  for (int i = 0; i < (thread ? std::min(1 + kNeighbours, threads_) : threads_); i++)
    done += drain((thread + i) % threads_, thread);
  if (done && (unfinished_ -= done) == 0)
    finished_.notify();
}

// Claims shrink as the work runs out: long runs keep memory streaming, and short ones let all threads end together.
// The owner takes them from the front, and others from the back.
int Pool::drain(int owner, int thread) {
  std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
  for (int done = 0;;) {
    uint64_t seen = bounds;
    const int begin = int(uint32_t(seen));
    const int end = int(seen >> 32);
    const int count = std::max(1, (end - begin) / 3);
    if (begin == end)
      return done;
    const int first = owner == thread ? begin : end - count;
    if (!bounds.compare_exchange_weak(seen, owner == thread ? range_of(begin + count, end) : range_of(begin, first)))
      continue;
    call_(work_, first, first + count, thread);
    done += count;
  }
}

void Pool::time(int tasks, Call call, const void* work) {
  std::vector<double>& seconds = trace->emplace_back();
  for (int task = 0; task < tasks; task++) {
    const double began = now();
    call(work, task, task + 1, 0);
    seconds.push_back(now() - began);
  }
}

}  // namespace qm
