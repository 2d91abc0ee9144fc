#include "pool.h"

#include <algorithm>

#include "boundary.h"
#include "spin.h"

namespace qm {
namespace {

int unclaimed(uint64_t ticket) { return int(ticket >> 32) - int(uint32_t(ticket)); }

}  // namespace

template <class Ready>
void Pool::Signal::wait(Ready ready) {
  if (spin_until(ready)) return;
  std::unique_lock lock(mutex_);
  sleepers_++;
  woken_.wait(lock, ready);
  sleepers_--;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard lock(mutex_);
  }  // a sleeper has now either seen the change or begun to wait
  woken_.notify_all();
}

Pool::Pool(int threads) : most_(threads), wanted_(threads) {
  require(threads >= 1 && threads <= 1024, "the number of threads is out of range");
}

void Pool::want(int threads) { wanted_ = std::clamp(threads, 1, most_); }

void Pool::resize() {
  const int wanted = wanted_;
  if (wanted == int(helpers_.size()) + 1) return;
  stop();
  threads_ = wanted;
  for (int thread = 1; thread < wanted; thread++)
    helpers_.emplace_back([this, thread] {
      while (!stopping_) {
        posted_.wait([this] { return unclaimed(ticket_) > 0 || stopping_; });
        take_tasks(thread);
      }
    });
}

void Pool::stop() {
  stopping_ = true;
  posted_.notify();
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
  stopping_ = false;
}

void Pool::share(int tasks, Call call, const void* work) {
  call_ = call;
  work_ = work;
  unfinished_ = tasks;
  ticket_ = uint64_t(tasks) << 32;
  posted_.notify();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// Claims shrink as the work runs out: long runs keep memory streaming, and short ones let all threads end together.
void Pool::take_tasks(int thread) {
  for (uint64_t ticket = ticket_; unclaimed(ticket) > 0; ticket = ticket_) {
    const int begin = int(uint32_t(ticket)), count = std::max(1, unclaimed(ticket) / (2 * threads_));
    if (!ticket_.compare_exchange_weak(ticket, ticket + count)) continue;
    call_(work_, begin, begin + count, thread);
    if ((unfinished_ -= count) == 0) finished_.notify();
  }
}

}  // namespace qm
