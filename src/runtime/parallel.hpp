// The thread pool.
#pragma once

#include "runtime/types.hpp"

namespace fastconv {

constexpr int kMaxThreads = 256;

// What one thread carries from task to task within a parallel_for.
struct Worker {
  char* scratch;
  Index holds;  // for the task's own use: which input the scratch already holds; starts as -1
};

using TaskFunction = void (*)(const void* context, Index task, Worker& worker);

Status run_tasks(Index tasks, int threads, Index scratch_bytes, TaskFunction function, const void* context);

// Calls body(task, worker) for each task in [0, tasks), in no fixed order, so a result must not depend
// on which thread ran what. Each thread starts on its own run of consecutive tasks and then helps the
// others. Ctrl-C is noticed between tasks: keep each well under 0.1 s.
template <class Body>
static Status parallel_for(Index tasks, int threads, Index scratch_bytes, const Body& body) {
  const TaskFunction call = [](const void* context, Index task, Worker& worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  return run_tasks(tasks, threads, scratch_bytes, call, &body);
}

// The calling thread asks this now and then during a long parallel_for; non-zero abandons the call.
void set_interrupt_check(int (*check)());

}  // namespace fastconv

#if defined(_WIN32)
#define FC_EXPORT __declspec(dllexport)
#else
#define FC_EXPORT __attribute__((visibility("default")))
#endif

// The default thread count. threadpoolctl finds these by name in the shared library.
extern "C" {
FC_EXPORT int fastconv_get_num_threads();
FC_EXPORT void fastconv_set_num_threads(int threads);
}
