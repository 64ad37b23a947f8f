// Carves one block of scratch into arrays.
#pragma once

#include "kernels/vec.hpp"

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
    used_ =
        count > (kTooMuch - used_) / Index(sizeof(T)) ? kTooMuch : used_ + round_up(count * sizeof(T), 64);
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

  Index used() const { return used_; }

 private:
  static constexpr Index kTooMuch = Index(1) << 60;
  char* memory_ = nullptr;
  Index used_ = 0;
};

}  // namespace
}  // namespace fastconv
