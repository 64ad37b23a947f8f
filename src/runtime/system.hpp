// What the runtime needs from the operating system. No other C++ file calls it.
#pragma once

#include <atomic>

#include "runtime/types.hpp"

namespace fastconv::os {

// Null if there is no memory.
void* allocate(Index bytes, Index alignment);
void release(void* memory);

// The size of the pages that prefer_huge_pages() can ask for, or 0.
extern const Index kHugePage;
void prefer_huge_pages(void* memory, Index bytes);

// Registers what a forked child does first, where processes fork.
void after_fork(void (*in_child)());

// On Linux, threads that start after this run on the cores so named, and not on those of their creator.
void add_thread_core(int core);

// A thread that runs for ever, and that receives none of the process's signals. It can sleep.
class Thread {
 public:
  bool start(void (*body)(void*), void* argument);

  // For the thread itself. Whoever sets the flag must then call wake().
  void sleep_until(const std::atomic<bool>& flag);
  void wake();

  // The rest are for one other thread at a time, and do nothing but on Linux. They never let this thread
  // onto a core that it was not allowed.
  bool has_stalled();   // whether it has had no time on a core since this was last asked
  bool bring_here();    // moves it to the asking thread's core, if it may run there
  void send_away();     // after that: moves it to any other, and keeps it off this one
  void revise_cores();  // allows it that core again, once the asking thread has left it

 private:
  struct Native;
  Native* native_ = nullptr;
};

}  // namespace fastconv::os
