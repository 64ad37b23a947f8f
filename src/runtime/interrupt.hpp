// Lets a task that cannot be made short notice Ctrl-C.
#pragma once

namespace fastconv {

// Whether the parallel_for that this thread is working on has been abandoned. The task may then stop with
// its work undone. It reads the clock, so ask between steps of a microsecond or more.
bool abandoned();

}  // namespace fastconv
