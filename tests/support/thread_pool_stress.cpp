// Exercises the thread pool for ThreadSanitizer; tools/check_sanitizers.sh builds and runs it. The tasks
// use plain memory, so a task run twice, a shared scratch or a missing barrier is a reported race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "runtime/parallel.hpp"

namespace {

using namespace fastconv;

thread_local bool interrupted = false;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

void run_job(Index tasks, int threads, bool nests) {
  std::vector<int> runs(tasks);
  const Status status = parallel_for(tasks, threads, 256, [&](Index task, Worker& worker) {
    std::fill_n(worker.scratch, 256, static_cast<char>(task));
    if (nests) run_job(3, 2, false);
    if (task % 4 == 0) std::this_thread::yield();  // lets the helpers in, even on one core
    runs[task] += worker.scratch[255] == static_cast<char>(task);
  });
  require(status == Status::ok && std::count(runs.begin(), runs.end(), 1) == tasks, "each task runs once");
}

void interrupt_job() {
  std::vector<int> runs(100'000);
  interrupted = true;
  const Status status = parallel_for(runs.size(), 4, 0, [&](Index task, Worker&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ++runs[task];
  });
  interrupted = false;
  require(status == Status::interrupted && std::count(runs.begin(), runs.end(), 0) > 0, "a job can stop");
}

void call_at_random(int seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < 1000; ++round) {
    run_job(random() % 40, 1 + random() % 8, round % 10 == 0);
    if (round % 200 == 0) interrupt_job();
    // Long enough for the helpers to stop spinning, so that waking them is tested too.
    if (round % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 600));
  }
}

}  // namespace

int main() {
  set_interrupt_check([] { return static_cast<int>(interrupted); });
  call_at_random(0);
  std::vector<std::thread> callers;
  for (int seed = 1; seed <= 4; ++seed) callers.emplace_back(call_at_random, seed);
  for (std::thread& caller : callers) caller.join();
  std::puts("The thread pool ran 5,000 jobs.");
}
