// Copies the input under a panel so that, for every tap, neighbouring outputs read neighbouring values.
#pragma once

#include "kernels/gradient/interface.hpp"
#include "kernels/source.hpp"

namespace fastconv {
namespace {

// One axis of a patch: a few runs, each of which holds every stride-th input. Taps whose inputs lie a
// whole number of strides apart share a run, unless they are so far apart that it would be mostly gaps.
struct PatchAxis {
  PatchAxis(const Axis& axis, Index outputs) : axis(axis) {
    Index divisor = axis.stride;
    for (Index rest = axis.dilation; rest;) divisor = std::exchange(rest, divisor % rest);
    shift = axis.dilation / divisor;
    runs = shift > outputs ? axis.kernel : min(axis.kernel, axis.stride / divisor);
    halo = (ceil_div(axis.kernel, runs) - 1) * shift;
    run_length = outputs + halo;
  }

  Index size() const { return runs * run_length; }
  Index position(Index tap) const { return tap % runs * run_length + tap / runs * shift; }
  Index input(Index output, Index run) const {
    return output * axis.stride + run * axis.dilation - axis.before;
  }

  const Axis axis;
  Index runs, shift, halo, run_length;
};

// Distances, in elements, between the values that neighbouring channels, images and outputs read.
struct Steps {
  Index channel, image, row, column;
};

template <class T>
class Patch {
 public:
  Patch(const FilterGradient& job, Index columns)
      : source_(job.x),
        rows_(job.plan.vertical, job.plan.panel.rows),
        spacing_(column_spacing(job.plan)),
        columns_(thinned(job.plan.horizontal, spacing_), (columns - 1) * spacing_ + 1),
        in_place_(job.plan.lanes_hold_filters && readable_in_place(job)) {
    const Index *strides = job.x.strides, plane = rows_.size() * columns_.size(), size = sizeof(T);
    steps = in_place_ ? Steps{strides[1] / size, strides[0] / size, strides[3] / size * rows_.axis.stride,
                              strides[4] / size * job.plan.horizontal.stride}
                      : Steps{plane * job.plan.panel.images, plane, columns_.size(), spacing_};
  }

  Index elements(Index channels) const { return in_place_ ? 0 : channels * steps.channel; }

  Index tap_offset(Index row, Index column) const {
    if (!in_place_) return rows_.position(row) * steps.row + columns_.position(column);
    const Index* strides = source_.array.strides;
    return (row * rows_.axis.dilation * strides[3] + column * columns_.axis.dilation * strides[4]) /
           Index(sizeof(T));
  }

  // Returns the value that the first tap of the first channel reads for the panel's first pixel.
  const T* read(const Panel& start, const Panel& size, Index channel, Index channels, T* buffer) const {
    if (in_place_) {
      return reinterpret_cast<const T*>(source_.volume(start.images, channel)) + start.rows * steps.row +
             start.columns * steps.column;
    }
    for (Index row_run = 0; row_run < rows_.runs; ++row_run) {
      for (Index run = 0; run < columns_.runs; ++run) {
        const Run down = locate(rows_, start.rows, row_run, size.rows + rows_.halo, 3);
        const Run across = locate(columns_, start.columns * spacing_, run, columns_.run_length, 4);
        T* target = buffer + row_run * rows_.run_length * steps.row + run * columns_.run_length;
        for (Index c = 0; c < channels; ++c) {
          for (Index n = 0; n < size.images; ++n) {
            read_block(source_.volume(start.images + n, channel + c), down, across,
                       target + c * steps.channel + n * steps.image);
          }
        }
      }
    }
    return buffer;
  }

  Steps steps;

 private:
  // Only vectors need their values side by side, and whole rows copy faster than every other value.
  static Index column_spacing(const FilterGradientPlan& plan) {
    return plan.lanes_hold_filters && plan.horizontal.stride <= 4 ? plan.horizontal.stride : 1;
  }

  static Axis thinned(const Axis& axis, Index spacing) {
    return {axis.kernel, axis.stride / spacing, axis.dilation, axis.before};
  }

  // Values that are broadcast one at a time can lie anywhere, as long as none of them is padding.
  static bool readable_in_place(const FilterGradient& job) {
    const auto unpadded = [&](const Axis& axis, int i) {
      const Index last = (job.dy.shape[i] - 1) * axis.stride + (axis.kernel - 1) * axis.dilation;
      return axis.before == 0 && last < job.x.shape[i];
    };
    Index address_bits = reinterpret_cast<std::intptr_t>(job.x.data);
    for (int i = 0; i < job.x.rank; ++i) address_bits |= job.x.strides[i];
    return holds<T>(job.x) && address_bits % Index(sizeof(T)) == 0 && unpadded(job.plan.vertical, 3) &&
           unpadded(job.plan.horizontal, 4);
  }

  // Of `length` positions, those in [first, last) are inputs, `step` bytes apart from `offset` on.
  struct Run {
    Index length, first, last, offset, step;
  };

  Run locate(const PatchAxis& patch, Index output, Index run, Index length, int axis) const {
    const Index start = patch.input(output, run), stride = patch.axis.stride,
                bytes = source_.array.strides[axis];
    const auto [first, last] = inside(start, stride, length, source_.array.shape[axis]);
    return {length, first, last, first < last ? (start + first * stride) * bytes : 0,
            last - first > 1 ? stride * bytes : 0};
  }

  FC_INLINE void read_block(const char* volume, const Run down, const Run across, T* block) const {
    const Index pitch = steps.row, count = across.last - across.first;
    if (count < across.length || down.last - down.first < down.length) {
      if (pitch == across.length) {
        fill_run(block, down.length * pitch, T(0));
      } else {
        for (Index y = 0; y < down.length; ++y) fill_run(block + y * pitch, across.length, T(0));
      }
    }
    const bool contiguous = source_.native && across.step == sizeof(T);
    const char* line = volume + down.offset + across.offset;
    for (Index y = down.first; y < down.last && count > 0; ++y, line += down.step) {
      T* target = block + y * pitch + across.first;
      contiguous ? copy_run<T>(line, count, target) : source_.read(line, across.step, count, target);
    }
  }

  const Source<T> source_;
  const PatchAxis rows_;
  const Index spacing_;
  const PatchAxis columns_;
  const bool in_place_;
};

}  // namespace
}  // namespace fastconv
