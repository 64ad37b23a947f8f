// Threads that another library already has. Using them saves two pools from fighting over the cores.
#pragma once

namespace fastconv {

// As OpenMP's GOMP_parallel: runs body(data) on every thread of a team, the caller among them.
using Team = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// This thread's calls run on `team` from now on; null means our own pool. Returns the one that it replaces.
Team borrow_team(Team team);

}  // namespace fastconv
