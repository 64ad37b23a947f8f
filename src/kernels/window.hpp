// The arithmetic of a window along one axis. fastconv/_core/window.py is its counterpart for the planners.
#pragma once

#include "kernels/interface.hpp"
#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// The positions from the start of one window to the end of the last of `outputs`.
FC_INLINE Index reach(const Window& window, Index outputs = 1) {
  return (outputs - 1) * window.stride + (window.kernel - 1) * window.dilation + 1;
}

FC_INLINE Index input_position(const Window& window, Index output, Index tap = 0) {
  return output * window.stride + tap * window.dilation - window.before;
}

// Taps j, j + phases and so on read the same positions, for outputs that are a phase's dilation apart.
FC_INLINE Index phases_of(const Window& window) {
  return min(window.stride / gcd(window.stride, window.dilation), window.kernel);
}

FC_INLINE Index phase_dilation(const Window& window) {
  return window.dilation / gcd(window.stride, window.dilation);
}

// The size, in whole units and about `most` at most, that cuts `total` into near-equal parts.
FC_INLINE Index even_part(Index total, Index most, Index unit = 1) {
  return most >= total ? total : min(round_up(ceil_div(total, ceil_div(total, most)), unit), total);
}

// Positions start, start + step and so on.
struct Samples {
  Index start, step, count;
};

// Of some samples, those in [first, last) lie inside the array.
struct Inside {
  Index first, last;
  Index count() const { return last - first; }
};

FC_INLINE Inside inside(Samples samples, Index size) {
  const auto steps_to = [&](Index position) {
    const Index distance = max<Index>(position - samples.start, 0);
    return min(samples.count, samples.step == 1 ? distance : ceil_div(distance, samples.step));
  };
  return {steps_to(0), steps_to(size)};
}

// One axis of a packed copy of the input: a few runs, end to end. Run r holds every step-th input from
// tap r on, and serves taps r, r + runs and so on, at places `shift` apart.
struct PackedAxis {
  // A run for each phase of the stride, so that neighbouring outputs read neighbouring places.
  static PackedAxis by_phase(const Window& window, Index outputs) {
    const Index runs = phases_of(window), shift = phase_dilation(window);
    if (runs == window.kernel || shift > outputs) return by_tap(window, outputs);
    return {window, runs, shift, window.stride, 1, outputs};
  }

  // For a stride or a dilation that leaves most of the input unread.
  static PackedAxis by_tap(const Window& window, Index outputs) {
    return {window, window.kernel, 1, window.stride, 1, outputs};
  }

  // The input as it lies, which is the quickest to copy.
  static PackedAxis whole(const Window& window, Index outputs) {
    return {window, 1, window.dilation, 1, window.stride, outputs};
  }

  // The same, without what a common factor of the stride and the dilation passes over.
  static PackedAxis thinned(const Window& window, Index outputs) {
    const Index common = gcd(window.stride, window.dilation);
    return {window, 1, window.dilation / common, common, window.stride / common, outputs};
  }

  PackedAxis() = default;
  PackedAxis(const Window& window, Index runs, Index shift, Index step, Index spacing, Index outputs)
      : window(window), runs(runs), shift(shift), step(step), spacing(spacing) {
    halo = (runs == 1 ? window.kernel - 1 : (window.kernel - 1) / runs) * shift;
    length = run_length(outputs);
  }

  Index size() const { return runs * length; }
  Index run_length(Index outputs) const { return (outputs - 1) * spacing + 1 + halo; }
  Index taps(Index run) const { return runs == 1 ? window.kernel : ceil_div(window.kernel - run, runs); }
  Index place(Index tap) const { return runs == 1 ? tap * shift : tap % runs * length + tap / runs * shift; }

  // What a run holds for the outputs from `first` on.
  Samples samples(Index run, Index first, Index outputs) const {
    return {input_position(window, first, run), step, run_length(outputs)};
  }

  Window window;
  Index runs, shift, step;
  Index spacing;       // between the places that neighbouring outputs read
  Index halo, length;  // of each run
};

// Where each of `count` taps lies in a packed volume, in the order of a filter's weights.
FC_INLINE void list_taps(const PackedAxis* axes, const Index (&steps)[3], Index channel_step, Index count,
                         Index* offsets) {
  Index* offset = offsets;
  for (Index z = 0; z < axes[0].window.kernel; ++z) {
    for (Index y = 0; y < axes[1].window.kernel; ++y) {
      const Index row = axes[0].place(z) * steps[0] + axes[1].place(y) * steps[1];
      for (Index x = 0; x < axes[2].window.kernel; ++x) *offset++ = row + axes[2].place(x) * steps[2];
    }
  }
  for (const Index* earlier = offsets; offset < offsets + count;) *offset++ = *earlier++ + channel_step;
}

// Calls visit(z, samples down, samples across, planes, rows and columns before it) for each rectangle of a
// packed volume.
template <class Visitor>
FC_INLINE void for_each_rectangle(const PackedAxis* axes, const Index* first, const Index* outputs,
                                  Visitor visit) {
  for (Index z_run = 0; z_run < axes[0].runs; ++z_run) {
    const Samples deep = axes[0].samples(z_run, first[0], outputs[0]);
    for (Index z = 0; z < deep.count; ++z) {
      for (Index y_run = 0; y_run < axes[1].runs; ++y_run) {
        for (Index x_run = 0; x_run < axes[2].runs; ++x_run) {
          visit(deep.start + z * deep.step, axes[1].samples(y_run, first[1], outputs[1]),
                axes[2].samples(x_run, first[2], outputs[2]), z_run * axes[0].length + z,
                y_run * axes[1].length, x_run * axes[2].length);
        }
      }
    }
  }
}

}  // namespace
}  // namespace fastconv
