#include "runtime/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>
#include <utility>

#include "runtime/interrupt.hpp"
#include "runtime/scratch.hpp"
#include "runtime/system.hpp"
#include "runtime/team.hpp"

namespace fastconv {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two calls, short enough to leave the core to other libraries.
constexpr auto kSpinTime = std::chrono::microseconds(200);
// A helper that has not run for this long has lost its core, and may not get it back for milliseconds.
constexpr auto kStallTime = std::chrono::microseconds(30);
// For this long afterwards it does not spin, which would use up its share of that core.
constexpr auto kCrowdedTime = std::chrono::milliseconds(20);
constexpr auto kInterruptInterval = std::chrono::milliseconds(50);

std::atomic<int> default_threads{1};
int (*interrupt_check)() = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(Condition done, Clock::duration longest) {
  const auto deadline = Clock::now() + longest;
  while (!done()) {
    if (Clock::now() > deadline) return false;
    relax();
  }
  return true;
}

// A thread's view of the job that it is working on.
struct Watch {
  std::atomic<bool>& abandoned;
  bool is_caller;
  Clock::time_point next_check = Clock::now() + kInterruptInterval;

  bool poll() {
    if (is_caller && !abandoned && interrupt_check && Clock::now() > next_check) {
      if (interrupt_check()) abandoned = true;
      next_check = Clock::now() + kInterruptInterval;
    }
    return abandoned;
  }
};

thread_local Watch* current_watch = nullptr;

class Job {
 public:
  Job(Index tasks, int threads, Index scratch_bytes, TaskFunction function, const void* context)
      : threads(threads), scratch_bytes_(scratch_bytes), function_(function), context_(context) {
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(tasks * i / threads, std::memory_order_relaxed);
      shares_[i].stop = tasks * (i + 1) / threads;
    }
  }

  // Seat 0 is the caller's. Any thread can finish the job alone, so only the caller's failure counts.
  Status work(int seat) {
    const Scratch scratch(scratch_bytes_);
    if (!scratch.data) return seat == 0 ? abandon(Status::no_memory) : Status::no_memory;
    Worker worker{scratch.data, -1};
    Watch watch{abandoned_, seat == 0};
    Watch* const outer = std::exchange(current_watch, &watch);
    for (int i = 0; i < threads; ++i) {
      Share& share = shares_[(seat + i) % threads];
      for (Index task; !abandoned_ && (task = share.next++) < share.stop; watch.poll())
        function_(context_, task, worker);
    }
    current_watch = outer;
    return abandoned_ ? Status::interrupted : Status::ok;
  }

  // For the caller, while the others finish their last tasks.
  Watch callers_watch() { return {abandoned_, true}; }

  const int threads;

 private:
  Status abandon(Status reason) {
    abandoned_ = true;
    return reason;
  }

  struct alignas(64) Share {
    std::atomic<Index> next;
    Index stop;
  };
  const Index scratch_bytes_;
  const TaskFunction function_;
  const void* const context_;
  std::atomic<bool> abandoned_{false};
  Share shares_[kMaxThreads];
};

class Pool {
 public:
  // A call that finds the pool taken does all of its own work.
  Status run(Job& job) {
    if (taken_.exchange(true)) return job.work(0);
    while (hired_ < job.threads - 1 && hire()) {
    }
    const int seats = std::min(hired_ + 1, job.threads);
    job_ = &job;
    for (int seat = 1; seat < seats; ++seat) helpers_[seat].wake();
    Status status = job.work(0);
    // A helper announces itself before it looks for the job, so none can still be holding it after this.
    job_ = nullptr;
    Watch watch = job.callers_watch();
    wait_for_helpers(watch);
    if (watch.abandoned && status == Status::ok) status = Status::interrupted;
    taken_ = false;
    return status;
  }

 private:
  struct alignas(64) Helper {
    Pool* pool;
    std::atomic<bool> called{false}, asleep{false}, working{false};
    std::atomic<Clock::time_point> crowded_until{Clock::time_point{}};
    os::Thread thread;

    void wake() {
      thread.revise_cores();
      called = true;
      if (asleep) thread.wake();
    }

    void wait() {
      const bool crowded = Clock::now() < crowded_until.load();
      if (crowded || !spin_until([&] { return called.load(); }, kSpinTime)) {
        asleep = true;
        thread.sleep_until(called);
        asleep = false;
      }
      called = false;
    }

    // Another library's idle threads may spin on this helper's core. The caller's has nothing else to do.
    void finish_on_callers_core(Watch& watch) {
      crowded_until = Clock::now() + kCrowdedTime;
      if (!thread.bring_here()) return;
      while (working) {
        crowded_until = Clock::now() + kCrowdedTime;
        watch.poll();
        std::this_thread::yield();
      }
      thread.send_away();
    }
  };

  void wait_for_helpers(Watch& watch) {
    const auto start = Clock::now();
    while (!spin_until([&] { return working_ == 0; }, kStallTime)) {
      for (int seat = 1; seat <= hired_; ++seat) {
        Helper& helper = helpers_[seat];
        if (helper.working && helper.thread.has_stalled()) helper.finish_on_callers_core(watch);
      }
      watch.poll();
      if (Clock::now() > start + kSpinTime) std::this_thread::yield();
    }
  }

  static void serve(void* argument) {
    Helper& helper = *static_cast<Helper*>(argument);
    Pool& pool = *helper.pool;
    const int seat = static_cast<int>(&helper - pool.helpers_);
    for (;;) {
      helper.wait();
      helper.working = true;
      ++pool.working_;
      if (Job* job = pool.job_; job && seat < job->threads) job->work(seat);
      --pool.working_;
      helper.working = false;
    }
  }

  bool hire() {
    Helper& helper = helpers_[hired_ + 1];
    helper.pool = this;
    const bool started = helper.thread.start(serve, &helper);
    hired_ += started;
    return started;
  }

  std::atomic<bool> taken_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> working_{0};
  int hired_ = 0;
  Helper helpers_[kMaxThreads];
};

// Never destroyed: its threads outlive static destructors. A forked child has none of them, and starts anew.
Pool& pool() {
  alignas(Pool) static char storage[sizeof(Pool)];
  static Pool* const instance = [] {
    os::after_fork([] { new (storage) Pool; });
    return new (storage) Pool;
  }();
  return *instance;
}

thread_local Team borrowed_team = nullptr;

Status run_on_team(Job& job, Team team) {
  struct Seats {
    Job& job;
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> taken{1};
    Status status = Status::ok;
  } seats{job};
  const auto serve = [](void* data) {
    Seats& seats = *static_cast<Seats*>(data);
    if (std::this_thread::get_id() == seats.caller) {
      seats.status = seats.job.work(0);
    } else if (const int seat = seats.taken++; seat < seats.job.threads) {
      seats.job.work(seat);
    }
  };
  team(serve, &seats, 0, 0);  // at its usual size: asked for fewer threads, GNU OpenMP would end the others
  return seats.status;
}

}  // namespace

Team borrow_team(Team team) { return std::exchange(borrowed_team, team); }

Status run_tasks(Index tasks, int threads, Index scratch_bytes, TaskFunction function, const void* context) {
  if (tasks <= 0) return Status::ok;
  threads = static_cast<int>(std::clamp<Index>(threads, 1, std::min<Index>(tasks, kMaxThreads)));
  Job job(tasks, threads, scratch_bytes, function, context);
  if (threads == 1) return job.work(0);
  return borrowed_team ? run_on_team(job, borrowed_team) : pool().run(job);
}

bool abandoned() { return current_watch && current_watch->poll(); }

void set_interrupt_check(int (*check)()) {
  interrupt_check = check;
  pool();  // built now, under the GIL, so that no fork can catch it half made
}

}  // namespace fastconv

int fastconv_get_num_threads() { return fastconv::default_threads; }

void fastconv_set_num_threads(int threads) {
  fastconv::default_threads = std::clamp(threads, 1, fastconv::kMaxThreads);
}
