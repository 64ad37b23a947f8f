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
        columns_(job.plan.horizontal, columns),
        in_place_(job.plan.lanes_hold_filters && readable_in_place(job)) {
    const Index *strides = job.x.strides, plane = rows_.size() * columns_.size(), size = sizeof(T);
    steps = in_place_ ? Steps{strides[1] / size, strides[0] / size, strides[3] / size * rows_.axis.stride,
                              strides[4] / size * columns_.axis.stride}
                      : Steps{plane * job.plan.panel.images, plane, columns_.size(), 1};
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
    for (Index c = 0; c < channels; ++c) {
      for (Index n = 0; n < size.images; ++n) {
        read_plane(source_.volume(start.images + n, channel + c), start, size.rows,
                   buffer + c * steps.channel + n * steps.image);
      }
    }
    return buffer;
  }

  Steps steps;

 private:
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

  void read_plane(const char* volume, const Panel& start, Index rows, T* plane) const {
    const Index pitch = steps.row, length = columns_.run_length, stride = columns_.axis.stride;
    for (Index row_run = 0; row_run < rows_.runs; ++row_run) {
      for (Index run = 0; run < columns_.runs; ++run) {
        const Index x = columns_.input(start.columns, run);
        T* target = plane + row_run * rows_.run_length * pitch + run * length;
        for (Index i = 0, count = rows + rows_.halo; i < count; ++i, target += pitch) {
          source_.read_line(source_.line(volume, 0, rows_.input(start.rows + i, row_run)), x, stride, length,
                            target);
        }
      }
    }
  }

  const Source<T> source_;
  const PatchAxis rows_, columns_;
  const bool in_place_;
};

}  // namespace
}  // namespace fastconv
