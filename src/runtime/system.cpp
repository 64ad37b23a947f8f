#include "runtime/system.hpp"

#include <cstdlib>
#include <new>

#if defined(_WIN32)
#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#endif

namespace fastconv::os {
namespace {

constexpr Index kStackBytes = 2 << 20;  // musl and macOS would give a thread less than the kernels may use

#if defined(__linux__)
cpu_set_t named_cores;
#endif

}  // namespace

#if defined(_WIN32)

void* allocate(Index bytes, Index alignment) { return _aligned_malloc(bytes, alignment); }
void release(void* memory) { _aligned_free(memory); }
void after_fork(void (*)()) {}

struct Thread::Native {
  void (*body)(void*);
  void* argument;
  SRWLOCK lock = SRWLOCK_INIT;
  CONDITION_VARIABLE bell = CONDITION_VARIABLE_INIT;

  static DWORD WINAPI run(void* self) {
    static_cast<Native*>(self)->body(static_cast<Native*>(self)->argument);
    return 0;
  }

  bool start() {
    const HANDLE thread =
        CreateThread(nullptr, kStackBytes, run, this, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
    if (thread) CloseHandle(thread);
    return thread != nullptr;
  }
};

void Thread::sleep_until(const std::atomic<bool>& flag) {
  AcquireSRWLockExclusive(&native_->lock);
  while (!flag) SleepConditionVariableSRW(&native_->bell, &native_->lock, INFINITE, 0);
  ReleaseSRWLockExclusive(&native_->lock);
}

void Thread::wake() {
  AcquireSRWLockExclusive(&native_->lock);
  ReleaseSRWLockExclusive(&native_->lock);
  WakeConditionVariable(&native_->bell);
}

#else

void* allocate(Index bytes, Index alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}
void release(void* memory) { std::free(memory); }
void after_fork(void (*in_child)()) { pthread_atfork(nullptr, nullptr, in_child); }

struct Thread::Native {
  void (*body)(void*);
  void* argument;
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t bell = PTHREAD_COND_INITIALIZER;
  pthread_t thread{};
#if defined(__linux__)
  timespec time_run{};
  cpu_set_t allowed{}, narrowed{};
  int core = -1;  // where bring_here() brought it, for as long as it is confined to `narrowed`

  bool confine() { return pthread_setaffinity_np(thread, sizeof narrowed, &narrowed) == 0; }

  // Someone else's choice stands, be it of other cores for this thread or to take the process off `core`.
  bool set_free() {
    if (core < 0) return true;
    cpu_set_t own, askers;
    if (pthread_getaffinity_np(thread, sizeof own, &own) == 0 && CPU_EQUAL(&own, &narrowed)) {
      if (sched_getaffinity(0, sizeof askers, &askers) != 0 || !CPU_ISSET(core, &askers)) return false;
      pthread_setaffinity_np(thread, sizeof allowed, &allowed);
    }
    core = -1;
    return true;
  }
#endif

  static void* run(void* self) {
    static_cast<Native*>(self)->body(static_cast<Native*>(self)->argument);
    return nullptr;
  }

  bool start() {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
    pthread_attr_setstacksize(&attributes, kStackBytes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    // The new thread inherits a full mask, so that Ctrl-C and timers reach Python's threads.
    sigset_t all, previous;
    sigfillset(&all);
    const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    for (int fault : faults) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const bool started = pthread_create(&thread, &attributes, run, this) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    pthread_attr_destroy(&attributes);
#if defined(__linux__)
    if (started && CPU_COUNT(&named_cores)) pthread_setaffinity_np(thread, sizeof named_cores, &named_cores);
#endif
    return started;
  }
};

void Thread::sleep_until(const std::atomic<bool>& flag) {
  pthread_mutex_lock(&native_->lock);
  while (!flag) pthread_cond_wait(&native_->bell, &native_->lock);
  pthread_mutex_unlock(&native_->lock);
}

void Thread::wake() {
  pthread_mutex_lock(&native_->lock);
  pthread_mutex_unlock(&native_->lock);
  pthread_cond_signal(&native_->bell);
}

#endif

bool Thread::start(void (*body)(void*), void* argument) {
  if (!native_) native_ = new (std::nothrow) Native{body, argument};
  return native_ && native_->start();
}

#if defined(__linux__)
void add_thread_core(int core) { CPU_SET(core, &named_cores); }

bool Thread::has_stalled() {
  const timespec before = native_->time_run;
  timespec& now = native_->time_run;
  clockid_t clock;
  if (pthread_getcpuclockid(native_->thread, &clock) != 0 || clock_gettime(clock, &now) != 0) return false;
  return now.tv_nsec == before.tv_nsec && now.tv_sec == before.tv_sec;
}

bool Thread::bring_here() {
  Native& own = *native_;
  const int core = sched_getcpu();
  if (core < 0 || !own.set_free()) return false;
  if (pthread_getaffinity_np(own.thread, sizeof own.allowed, &own.allowed) != 0) return false;
  if (!CPU_ISSET(core, &own.allowed) || CPU_COUNT(&own.allowed) < 2) return false;
  CPU_ZERO(&own.narrowed);
  CPU_SET(core, &own.narrowed);
  if (own.confine()) own.core = core;
  return own.core >= 0;
}

void Thread::send_away() {
  Native& own = *native_;
  own.narrowed = own.allowed;
  CPU_CLR(own.core, &own.narrowed);
  if (!own.confine()) pthread_setaffinity_np(own.thread, sizeof own.allowed, &own.allowed);
}

void Thread::revise_cores() {
  if (native_->core >= 0 && native_->core != sched_getcpu()) native_->set_free();
}
#else
void add_thread_core(int) {}
bool Thread::has_stalled() { return false; }
bool Thread::bring_here() { return false; }
void Thread::send_away() {}
void Thread::revise_cores() {}
#endif

#if defined(MADV_HUGEPAGE)
const Index kHugePage = 2 << 20;
void prefer_huge_pages(void* memory, Index bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }
#else
const Index kHugePage = 0;
void prefer_huge_pages(void*, Index) {}
#endif

}  // namespace fastconv::os
