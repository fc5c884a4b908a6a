// Shares a kernel's tasks among the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "vectors.h"

// A step is some 150 kernels of 0.1 ms each, and waking one of XLA's threads takes half of that. So these stay awake
// from one kernel to the next. The caller works too, and never waits for a helper that has not arrived.
class Threads {
 public:
  using Task = std::function<void(Index task, Index next)>;  // This thread does `next` afterwards, if it exists.

  explicit Threads(int count) : count_(count) {
    try {
      for (int helper = 1; helper < count; ++helper) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {  // A limit on threads. Those that there are take all the tasks.
    }
  }

  // `cost` is about the multiply-adds of all the tasks.
  void run(Index tasks, Index cost, const Task& task) {
    Job job{task, tasks, tasks >= 4 * count_};
    // Each CPU device of a mesh calls from a thread of its own. One gets the helpers.
    if (tasks < 2 || cost < kWorthSharing || taken_.exchange(true)) return job.work();
    job_ = &job;
    ++posted_;
    if (asleep_) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    job.work();
    job_ = nullptr;
    while (inside_) std::this_thread::yield();
    taken_ = false;
  }

 private:
  static constexpr Index kWorthSharing = 1 << 18;
  static constexpr std::chrono::microseconds kAwake{300};

  struct Job {
    const Task& task;
    Index tasks;
    bool claims_ahead;
    std::atomic<Index> claimed{0};

    void work() {
      for (Index now = claimed++; now < tasks;) {
        Index next = claims_ahead ? claimed++ : tasks;
        task(now, next);
        now = claims_ahead ? next : claimed++;
      }
    }
  };

  [[noreturn]] void help() {
    for (uint64_t seen = 0;;) {
      auto until = std::chrono::steady_clock::now() + kAwake;
      while (posted_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      if (posted_ == seen) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++asleep_;
        wake_.wait(lock, [&] { return posted_ != seen; });
        --asleep_;
      }
      seen = posted_;
      ++inside_;
      if (Job* job = job_) job->work();
      --inside_;
    }
  }

  const int count_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> posted_{0};
  std::atomic<int> inside_{0}, asleep_{0};
  std::atomic<bool> taken_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
