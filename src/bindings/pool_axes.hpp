// Turns an array's axes, in any memory order, into the few long ones that the reducing kernel walks. This
// follows the exact shape and strides of each call, as NumPy's iterator does, and makes no choice by cost.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "kernels/pool/interface.hpp"

namespace fastconv {

constexpr int kMaxNumPyRank = 64;

// Outermost first. A broadcast axis is outermost, and one of length 1 stays beside its neighbour.
template <class Integer>
void memory_order(int rank, const Integer* shape, const Integer* strides, int* order) {
  Index keys[kMaxNumPyRank];
  for (int a = 0; a < rank; ++a) {
    keys[a] = shape[a] <= 1 && a > 0       ? keys[a - 1]
              : shape[a] > 1 && strides[a] ? std::abs(strides[a])
                                           : INT64_MAX;
    int place = a;
    for (; place > 0 && keys[order[place - 1]] < keys[a]; --place) order[place] = order[place - 1];
    order[place] = a;
  }
}

inline Index span_of(const Window& window) { return (window.kernel - 1) * window.dilation + 1; }

inline bool pools(const PoolAxis& axis) {
  return axis.kernel > 1 || axis.stride > 1 || axis.before > 0 || axis.outputs != axis.size;
}

inline PoolAxis pool_axis(Window window, Index size, Index outputs, bool counts_padding = false,
                          Index input_step = 0, Index output_step = 0) {
  const Index first = counts_padding ? -window.before : 0, last = size + (counts_padding ? window.after : 0);
  return {window, size, outputs, first, last, input_step, output_step, 1};
}

inline bool counts_fully(const PoolAxis& axis) {
  return axis.counted_first <= -axis.before &&
         (axis.outputs - 1) * axis.stride + span_of(axis) - axis.before <= axis.counted_last;
}

// Makes `inner` cover `outer` too, if that describes the same windows. Longer axes mean fuller vectors.
inline bool absorb(PoolAxis& inner, const PoolAxis& outer, bool innermost) {
  const Index n = inner.size;
  const bool abutting =
      inner.before == 0 && span_of(inner) <= inner.stride && n == inner.outputs * inner.stride;
  if (!abutting || outer.input_step != n * inner.input_step) return false;
  if (innermost && inner.outputs == 1 && inner.dilation == 1 && outer.dilation == 1 && inner.kernel == n &&
      pools(outer)) {
    inner = {{outer.kernel * n, outer.stride * n, 1, outer.before * n, outer.after * n},
             outer.size * n,
             outer.outputs,
             outer.counted_first * n,
             outer.counted_last * n,
             inner.input_step,
             outer.output_step,
             1};
    return true;
  }
  const Index step = inner.outputs == 1 ? outer.output_step : inner.output_step;
  if (pools(outer) || outer.output_step != inner.outputs * step) return false;
  inner.counted_last = inner.size *= outer.size, inner.outputs *= outer.size, inner.output_step = step;
  return true;
}

// Whether the last axis should ride inside the one before it, or be the kernel's lines by itself.
inline bool keeps_channels(const PoolAxis& columns, const PoolAxis& last, Index accumulator_size) {
  if (pools(last) || columns.input_step != last.size * last.input_step) return false;
  const Index pixel = last.size * accumulator_size;
  return pixel < 64 || (columns.kernel > 5 * columns.stride && pixel <= 1 << 15);
}

struct ElementSizes {
  Index input, accumulator, output;
};

// `axes` are in memory order. Of those that are longer than 1 or pooled, there are at most kMaxAxes - 3.
inline void arrange(const PoolAxis* axes, int rank, ElementSizes sizes, ReducePlan& plan) {
  PoolAxis merged[ReducePlan::kMaxAxes];  // innermost first
  int count = 0;
  for (int a = rank - 1; a >= 0; --a) {
    PoolAxis axis = axes[a];
    if (axis.size == 1 && !pools(axis)) continue;
    if (axis.kernel == 1) axis.dilation = 1;
    if (axis.outputs == 1) axis.stride = span_of(axis);
    const bool innermost = count == 1 || (count == 2 && !pools(merged[0]) && merged[0].size >= 16);
    if (count == 0 || !absorb(merged[count - 1], axis, innermost)) merged[count++] = axis;
  }

  const PoolAxis unit = pool_axis({1, 1, 1, 0, 0}, 1, 1);
  const int riding = count > 1 && keeps_channels(merged[1], merged[0], sizes.accumulator);
  // Columns take scratch for their padding and gaps, and rows do not.
  const PoolAxis& line = merged[riding];
  const bool sparse =
      count == 0 || span_of(line) > 4 * line.size + 64 || line.stride > 8 * span_of(line) + 256;
  const int added = !riding + sparse;
  plan.rank = std::max(count + added, 4);
  for (int i = 0; i < plan.rank; ++i)
    plan.axes[plan.rank - 1 - i] = i >= added && i - added < count ? merged[i - added] : unit;

  // The kernel takes its step along a line from the channels, and tells dense output by these steps.
  PoolAxis &channels = plan.axes[plan.rank - 1], &columns = plan.axes[plan.rank - 2];
  if (added)
    channels.input_step = added == 2 ? sizes.input : columns.input_step, channels.output_step = sizes.output;
  if (columns.outputs == 1) columns.output_step = channels.size * sizes.output;

  if (plan.divisor_kind == Divisor::counted_positions && std::all_of(axes, axes + rank, counts_fully)) {
    plan.divisor_kind = Divisor::constant, plan.divisor = 1;
    for (int a = 0; a < rank; ++a) plan.divisor *= double(axes[a].kernel);
  }
  int exponent;
  const bool exact = plan.divisor_kind == Divisor::constant && std::frexp(plan.divisor, &exponent) == 0.5;
  plan.reciprocal = exact ? 1 / plan.divisor : 0;
}

inline void set_method(ReducePlan& plan, const ReduceMethod& method) {
  static_cast<ReduceMethod&>(plan) = method;
  PoolAxis* inner = plan.axes + plan.rank - 4;
  const Index most[4] = {method.tile_planes, method.tile_rows, method.tile_columns, inner[3].size};
  for (int a = 0; a < 4; ++a) inner[a].tile = std::min(most[a], inner[a].outputs);
}

inline void set_operation(ReducePlan& plan, const ReduceOperation& operation) {
  static_cast<ReduceOperation&>(plan) = operation;
}

}  // namespace fastconv
