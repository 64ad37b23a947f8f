// The sweep for one 3x3 filter, whose weights fit in registers. It adds the same terms in the same order as
// a program would, without the bookkeeping that costs so small a filter more than its arithmetic.
#pragma once

#include "kernels/rows/sweep.hpp"

namespace fastconv {
namespace {

// Returns false if it was to watch for NaNs, and made one.
template <bool Fused, bool Narrows, class T>
FC_NOINLINE bool sweep_three_by_three(const Sweep<T>& sweep, const T* taps, Index pitch,
                                      bool watch_for_nans) {
  constexpr int kRows = kMaxColumns, kSlots = kRegisters >= 32 ? 3 : 2;
  Vec<T> weights[9], total = {};
  FC_UNROLL
  for (int tap = 0; tap < 9; ++tap) weights[tap] = broadcast(taps[tap]);
  const Vec<T> start = broadcast(sweep.bias[0]);
  const bool rectifies = Fused && sweep.activation == kActivation<Relu>;
  char* const target = sweep.targets[0];
  const Index target_pitch = sweep.targets[1] - target, ahead = sweep.target_ahead;
  const T* const packed = sweep.packed;
  Stream next_input = {sweep.next_input.next,
                       ceil_div(sweep.next_input.lines_per_tile * kSlots, kTileVectors)};
  for (const Slot *slots = sweep.slots, *end = slots + sweep.slot_count; slots < end; slots += kSlots) {
    next_input.prefetch();
    Vec<T> sums[kSlots][kRows];
    FC_UNROLL
    for (int tap = 0; tap < 3 * (kRows + 2); ++tap) {
      FC_UNROLL
      for (int s = 0; s < kSlots; ++s) {
        const Vec<T> value = in_register(load<T>(packed + slots[s].packed + tap / 3 * pitch + tap % 3));
        FC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (tap < 3 * r || tap >= 3 * r + 9) continue;
          const Vec<T> product = value * weights[tap - 3 * r];
          sums[s][r] =
              computed_here((tap == 3 * r ? start : sums[s][r]) + (Fused ? product : in_register(product)));
        }
      }
    }
    const auto for_each = [&](auto body) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (int i = 0; i < kSlots * kRows; ++i) body(sums[i / kRows][i % kRows]);
    };
    if (rectifies) for_each([](Vec<T>& sum) FC_LAMBDA_INLINE { sum = Relu::apply(sum, Vec<T>{}); });
    if (!Fused && watch_for_nans) for_each([&](Vec<T>& sum) FC_LAMBDA_INLINE { total += sum; });
    FC_UNROLL
    for (int s = 0; s < kSlots; ++s) {
      const Slot slot = slots[s];
      FC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r >= slot.columns) break;
        store_sums<Narrows>(target + slot.target + r * target_pitch, sums[s][r], slot.lanes, true, ahead);
      }
    }
  }
  return !any_nan(total);
}

// That sweep multiplies by zero weights too. That is harmless unless it makes a NaN, and then the program,
// which skips them, runs after all.
template <bool Fused, class T>
void sweep_block(const Sweep<T>& sweep, Index pitch) {
  const Program<T>& program = sweep.program;
  if constexpr (std::is_floating_point_v<T>) {
    const T* taps = program.skips_zeros ? program.plain_weights() : sweep.weights;
    const auto run =
        sweep.narrows ? sweep_three_by_three<Fused, !Fused, T> : sweep_three_by_three<Fused, false, T>;
    if (program.is_three_by_three && run(sweep, taps, pitch, program.skips_zeros)) return;
  }
  run_sweep<T, Fused>(sweep);
}

}  // namespace
}  // namespace fastconv
