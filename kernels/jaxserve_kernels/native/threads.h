// The thread pool that shares a kernel's tasks among the cores.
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

// A step is some 150 kernels of 0.1 ms each, and waking one of XLA's threads takes half of that. So these workers
// spin from one kernel to the next. The caller works too, and never waits for a worker that has not joined the job.
class ThreadPool {
 public:
  // The same thread runs task `next` afterwards, if there is such a task, so its data can be prefetched.
  using Task = std::function<void(Index task, Index next)>;

  explicit ThreadPool(int count) : num_threads_(count) {
    try {
      for (int worker = 1; worker < count; ++worker) {
        std::thread([this] { run_worker(); }).detach();
      }
    } catch (const std::system_error&) {
      // The system limits threads. Those that did start take all the tasks.
    }
  }

  // Returns when all tasks are done. `cost` is about their number of multiply-adds.
  void run(Index num_tasks, Index cost, const Task& task) {
    Job job{task, num_tasks, num_tasks >= 4 * num_threads_};
    // Each CPU device of a mesh calls from a thread of its own. Only one at a time gets the workers.
    if (num_tasks < 2 || cost < kMinParallelCost || busy_.exchange(true)) {
      return job.work();
    }
    job_ = &job;
    ++num_posted_;
    if (num_asleep_) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    job.work();
    job_ = nullptr;
    while (num_working_) {
      std::this_thread::yield();
    }
    busy_ = false;
  }

 private:
  static constexpr Index kMinParallelCost = 1 << 18;
  static constexpr std::chrono::microseconds kSpinTime{300};

  struct Job {
    const Task& task;
    Index num_tasks;
    bool claims_ahead;  // A thread claims its next task before it runs the current one.
    std::atomic<Index> claimed{0};

    void work() {
      for (Index current = claimed++; current < num_tasks;) {
        Index next = claims_ahead ? claimed++ : num_tasks;
        task(current, next);
        current = claims_ahead ? next : claimed++;
      }
    }
  };

  [[noreturn]] void run_worker() {
    for (uint64_t num_seen = 0;;) {
      auto until = std::chrono::steady_clock::now() + kSpinTime;
      while (num_posted_ == num_seen && std::chrono::steady_clock::now() < until) {
        std::this_thread::yield();
      }
      if (num_posted_ == num_seen) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++num_asleep_;
        wake_.wait(lock, [&] { return num_posted_ != num_seen; });
        --num_asleep_;
      }
      num_seen = num_posted_;
      ++num_working_;
      if (Job* job = job_) {
        job->work();
      }
      --num_working_;
    }
  }

  const int num_threads_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> num_posted_{0};
  std::atomic<int> num_working_{0};
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
