// Maxima and minima over any footprint, as a few passes that each combine a few shifted runs.
#pragma once

#include "kernels/filter/order_blocks.hpp"
#include "kernels/math/reducers.hpp"

namespace fastconv {
namespace {

// The target may be a source, as long as no source lies before it and `bytes` is whole vectors.
using CombineRuns = void (*)(const char* const* sources, char* target, Index bytes);

template <class Stored, bool Greatest, int Count>
void combine_runs(const char* const* sources, char* target, Index bytes) {
  constexpr bool kBoolean = std::is_same_v<Stored, bool>, kFloat = std::is_floating_point_v<Stored>;
  using T = std::conditional_t<kBoolean, std::uint8_t, Stored>;
  const char* runs[Count];
  FC_UNROLL
  for (int i = 0; i < Count; ++i) runs[i] = sources[i];
  const auto combine = [&](Index x) FC_LAMBDA_INLINE {
    Vec<T> value = load<T>(runs[0] + x);
    FC_UNROLL
    for (int i = 1; i < Count; ++i) {
      const Vec<T> next = load<T>(runs[i] + x);
      if constexpr (kFloat) {
        value = Greatest ? Max<T>::combine(value, next) : -Max<T>::combine(-value, -next);
      } else {
        value = Greatest ? max(value, next) : min(value, next);
      }
    }
    if constexpr (kBoolean) value = min(value, broadcast(T(1)));  // NumPy's booleans can hold any byte
    store(target + x, value);
  };
  const Index last = bytes - kVectorBytes;
  for (Index x = 0; x < last; x += kVectorBytes) combine(x);
  combine(last);
}

// By the count of sources, from two on.
template <class Stored, bool Greatest>
constexpr CombineRuns kCombiners[kMostExtremeTaps - 1] = {
    combine_runs<Stored, Greatest, 2>, combine_runs<Stored, Greatest, 3>, combine_runs<Stored, Greatest, 4>,
    combine_runs<Stored, Greatest, 5>, combine_runs<Stored, Greatest, 6>};

const CombineRuns* combiners(const OrderFilter& job) {
  return visit_dtype(job.x.dtype, [&](auto type) -> const CombineRuns* {
    using Stored = typename decltype(type)::type;
    return job.method == OrderMethod::maximum ? kCombiners<Stored, true> : kCombiners<Stored, false>;
  });
}

struct Pass {
  ExtremeStep kind;
  std::int32_t line_taps, block_taps, extra_columns;
};

void combine_in_block(const OrderFilter& job, char* block, Index bytes, const Index* offsets) {
  const CombineRuns* combine = combiners(job);
  for (auto pass = reinterpret_cast<const Pass*>(job.steps); pass->kind == ExtremeStep::in_block; ++pass) {
    const char* sources[kMostExtremeTaps];
    for (int i = 0; i < pass->block_taps; ++i) sources[i] = block + *offsets++;
    bytes -= offsets[-1];
    combine[pass->block_taps - 2](sources, block, bytes);
  }
}

void combine_in_rows(const OrderFilter& job, const Plane& plane) {
  const CombineRuns* combine = combiners(job);
  const Pass* first = reinterpret_cast<const Pass*>(job.steps);
  const Index* first_offset = plane.offsets;
  for (; first->kind == ExtremeStep::in_block; ++first) first_offset += first->block_taps;
  for (Index y = 0; y < plane.rows; ++y) {
    const Index* offset = first_offset;
    for (const Pass* pass = first;; ++pass) {
      const char* sources[kMostExtremeTaps];
      const int count = pass->line_taps + pass->block_taps;
      for (int i = 0; i < count; ++i)
        sources[i] = (i < pass->line_taps ? plane.work : plane.in + y * plane.pitch) + *offset++;
      if (pass->kind == ExtremeStep::result) {
        combine[count - 2](sources, plane.out + y * plane.out_pitch, plane.width);
        break;
      }
      const Index bytes = plane.width + pass->extra_columns * job.x.itemsize;
      combine[count - 2](sources, plane.work, round_up(bytes, kVectorBytes));
    }
  }
}

}  // namespace
}  // namespace fastconv
