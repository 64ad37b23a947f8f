// Arithmetic in the type of the output, which NumPy does for SciPy's filters: integers wrap.
#pragma once

#include "kernels/filter/separable.hpp"
#include "kernels/io/sink.hpp"

namespace fastconv {
namespace {

template <class T>
using RunRounder = void (*)(T* values, Index count);

template <class T>
RunRounder<T> run_rounder(DType dtype) {
  return visit_dtype(dtype, [](auto type) -> RunRounder<T> {
    return [](T* values, Index count) {
      for (Index i = 0; i < count; ++i) values[i] = T(cast_sum<typename decltype(type)::type>(values[i]));
    };
  });
}

// `run` is contiguous, of the target's type, and is overwritten.
using RunMerger = void (*)(Merge merge, void* run, Index count, char* target, Index stride);

template <class Stored>
void merge_run(Merge merge, void* run, Index count, char* __restrict target, Index stride) {
  using Wrapping = std::conditional_t<std::is_integral_v<Stored>, std::make_unsigned_t<Bits<Stored>>, Stored>;
  Stored* __restrict values = static_cast<Stored*>(run);
  if (merge != Merge::add) {
    for (Index i = 0; i < count; ++i) values[i] = Stored(Wrapping(values[i]) * Wrapping(values[i]));
  }
  const auto finish = [&](Index step) FC_LAMBDA_INLINE {
    for (Index i = 0; i < count; ++i) {
      Stored value = values[i];
      if (merge != Merge::square)
        value = Stored(Wrapping(value) + Wrapping(read_element<Stored>(target + i * step)));
      if (merge == Merge::add_square_and_root) {
        constexpr bool kSingle = sizeof(Stored) < 4 || std::is_same_v<Stored, float>;
        value = kSingle ? cast_sum<Stored>(__builtin_sqrtf(value)) : cast_sum<Stored>(__builtin_sqrt(value));
      }
      __builtin_memcpy(target + i * step, &value, sizeof value);
    }
  };
  stride == sizeof(Stored) ? finish(sizeof(Stored)) : finish(stride);
}

inline RunMerger run_merger(DType dtype) {
  return visit_dtype(dtype, [](auto type) -> RunMerger { return merge_run<typename decltype(type)::type>; });
}

}  // namespace
}  // namespace fastconv
