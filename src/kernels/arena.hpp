// Carves one block of scratch into arrays.
#pragma once

#include "kernels/simd/vec.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

// Run the same take() calls twice: on a default Arena to learn the size, then on real memory.
class Arena {
 public:
  Arena() = default;
  explicit Arena(char* memory) : memory_(memory) {}

  template <class T>
  T* take(Index count) {
    const Index offset = used_;
    // Saturates, so that an absurd request fails to allocate instead of wrapping around.
    const bool absurd = count > (kTooMuch - used_) / Index(sizeof(T));
    used_ = absurd ? kTooMuch : used_ + round_up(count * sizeof(T), 64) + kGap;
    if (!memory_) return nullptr;
#if defined(FC_ADDRESS_SANITIZER)
    ASAN_POISON_MEMORY_REGION(memory_ + offset + count * sizeof(T), used_ - offset - count * sizeof(T));
#endif
    return reinterpret_cast<T*>(memory_ + offset);
  }

  Index used() const { return used_; }

 private:
  static constexpr Index kTooMuch = Index(1) << 60;
  // A sanitizer sees one allocation, so an overrun shows only if it meets a poisoned gap.
  static constexpr Index kGap = kAddressSanitizer ? 128 : 0;
  char* memory_ = nullptr;
  Index used_ = 0;
};

}  // namespace
}  // namespace fastconv
