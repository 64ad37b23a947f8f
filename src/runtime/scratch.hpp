// Temporary memory for kernels.
#pragma once

#include "runtime/types.hpp"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define FC_ADDRESS_SANITIZER
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define FC_ADDRESS_SANITIZER
#endif
#if defined(FC_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#endif

namespace fastconv {

#if defined(FC_ADDRESS_SANITIZER)
constexpr bool kAddressSanitizer = true;
#else
constexpr bool kAddressSanitizer = false;
#endif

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
