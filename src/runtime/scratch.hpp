// Temporary memory for kernels.
#pragma once

#include "runtime/types.hpp"

namespace fastconv {

// A block of uninitialised memory, aligned to a cache line. Each thread keeps its last few blocks,
// because faulting fresh pages in would cost a short call more than its arithmetic.
class Scratch {
 public:
  explicit Scratch(Index bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* data;  // null if there was no memory

 private:
  Index capacity_;
};

}  // namespace fastconv
