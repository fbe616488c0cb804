#include "runtime/thread_pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#include "runtime/float_mode.h"

namespace fused_xent {
namespace {

// About what it costs to sleep and be woken. It bridges the jobs of one call, and of a tight loop.
constexpr std::chrono::microseconds kSpin{50};

template <class Condition>
bool spin_until(Condition met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!met()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();  // the thread that we wait for may share this core
  }
  return true;
}

// The caller opens a slot for each worker it wants, and closes those still open when the work runs
// out. So it waits only for workers that have started, never for one that is yet to be scheduled.
class Pool {
 public:
  bool try_run(const Job& job) {
    if (taken_.exchange(true)) return false;
    const int offered = start_workers(job.threads - 1);
    job_ = &job;
    next_ = 0;
    finished_ = 0;
    open_slots_ = offered;
    to_wake_ = offered - (workers_ - sleeping_);
    wake_one();
    work(0);
    const int joined = offered - open_slots_.exchange(0);
    const auto all_finished = [&] { return finished_ == joined; };
    if (!spin_until(all_finished)) {
      // Sleeping frees this core for a worker that was preempted on another.
      std::unique_lock lock(mutex_);
      caller_sleeps_ = true;
      done_.wait(lock, all_finished);
      caller_sleeps_ = false;
    }
    taken_ = false;
    return true;
  }

 private:
  int start_workers(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // The threads that exist do the work.
    }
    return std::min(wanted, workers_);
  }

  void notify(std::condition_variable& condition) {
    {
      std::lock_guard lock(mutex_);
    }
    condition.notify_one();
  }

  // Waking a thread costs microseconds. So the caller wakes one, and each that wakes passes on to
  // two.
  void wake_one() {
    if (open_slots_ > 0 && to_wake_ > 0 && to_wake_-- > 0) notify(offer_);
  }

  // Ranges shrink as the work runs out, so that the threads finish together.
  void work(int slot) {
    const Job& job = *job_;
    for (std::int64_t begin = next_; begin < job.count;) {
      const std::int64_t share = (job.count - begin) / (2 * job.threads);
      const std::int64_t end = std::min(job.count, begin + std::clamp(share, job.least, job.most));
      if (!next_.compare_exchange_weak(begin, end)) continue;
      job.run(job.context, begin, end, slot);
      begin = next_;
    }
  }

  [[noreturn]] void serve() {
    const FloatMode mode;
    for (;;) {
      if (!spin_until([&] { return open_slots_ > 0; })) {
        std::unique_lock lock(mutex_);
        ++sleeping_;
        if (open_slots_ == 0) offer_.wait(lock);
        --sleeping_;
      }
      int slot = open_slots_;
      if (slot == 0 || !open_slots_.compare_exchange_strong(slot, slot - 1)) continue;
      wake_one(), wake_one();
      work(slot);
      ++finished_;
      if (caller_sleeps_) notify(done_);
    }
  }

  std::atomic<bool> taken_{false};
  int workers_ = 0;
  const Job* job_ = nullptr;
  alignas(64) std::atomic<std::int64_t> next_{0};
  alignas(64) std::atomic<int> open_slots_{0};
  std::atomic<int> finished_{0}, sleeping_{0}, to_wake_{0};
  std::atomic<bool> caller_sleeps_{false};
  std::mutex mutex_;
  std::condition_variable offer_, done_;
};

// Never destroyed: workers may outlive static destructors. A forked child has none of the workers
// and perhaps a held mutex, so it starts from a new pool.
alignas(Pool) unsigned char storage[sizeof(Pool)];
Pool* pool = nullptr;
void renew_pool() { pool = new (storage) Pool; }
[[maybe_unused]] const bool is_ready = (renew_pool(), true);
#if !defined(_WIN32)
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, renew_pool);
#endif

}  // namespace

void run_job(const Job& job) {
  // The pool is null only during another file's static initialisation.
  if (!pool || !pool->try_run(job)) job.run(job.context, 0, job.count, 0);
}

}  // namespace fused_xent
