// Maps with channels in the lanes: an array as it lies if its channels come last, or else a transposed copy.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// Steps are in elements.
template <class T>
struct Maps {
  T* origin;  // where row 0 would be
  Index row, pixel;
  T* at(Index y, Index x = 0) const { return origin + y * row + x * pixel; }
};

// The last window that starts at or before a position.
FC_INLINE Index last_window(const Window& window, Index position) {
  return (position + window.before) / window.stride;
}

// The first window that ends at or after a position. It is negative near the edge.
FC_INLINE Index first_window(const Window& window, Index position) {
  const Index start = position + window.before - reach(window) + 1;
  return start > 0 ? ceil_div(start, window.stride) : start / window.stride;
}

// Rows [top, bottom) of the input, in some channels of one image.
template <class T>
struct ChannelBand {
  const ChannelGradientPlan& plan;
  Index image, channel, channels, top, bottom;
  bool whole;  // it has every row

  char* address(const Array& array, Index y) const {
    return array.data + image * array.strides[0] + channel * array.strides[1] + y * array.strides[3];
  }

  // How far on the next band of an array lies, if the channels come first.
  Index ahead(const Array& array, Index rows) const {
    return !whole ? rows * array.strides[3]
                  : array.strides[1] * (array.shape[0] > 1 ? array.shape[1] : kLanes<T>);
  }

  // The array itself, or the place for a copy of its rows from `first` on.
  Maps<T> maps(const Array& array, Index first, Vec<T>* copy) const {
    const Index pixel = plan.channels_last ? array.shape[1] : kLanes<T>, row = array.shape[4] * pixel;
    return {plan.channels_last ? reinterpret_cast<T*>(address(array, 0))
                               : reinterpret_cast<T*>(copy) - first * row,
            row, pixel};
  }

  Maps<T> read(const Array& array, Index first, Index last, Vec<T>* copy) const {
    if (!plan.channels_last) {
      interleave<T>(address(array, first), array.strides[1], channels, (last - first) * array.shape[4],
                    {copy}, ahead(array, last - first));
    }
    return maps(array, first, copy);
  }

  void write(const Array& array, const Vec<T>* copy) const {
    if (plan.channels_last) return;
    deinterleave<T>(copy, (bottom - top) * array.shape[4], channels, address(array, top), array.strides[1],
                    sizeof(T), ahead(array, bottom - top));
  }
};

// A Tasks is made from (job, arena). A worker calls start() once, and for each of its slices begin(band),
// run(band) for every band, and end(band, slice).
template <class T, class Tasks>
Status for_each_band(const ChannelGradient& job) {
  const ChannelGradientPlan& plan = job.plan;
  const Index block = plan.block_vectors * kLanes<T>, blocks = ceil_div(job.input().shape[1], block);
  const Index height = job.input().shape[3], bands = ceil_div(height, plan.band_rows);
  Arena size;
  Tasks(job, size);
  return parallel_for(job.slices * blocks, job.threads, size.used(), [&](Index task, Worker& worker) {
    Arena arena(worker.scratch);
    Tasks tasks(job, arena);
    if (std::exchange(worker.holds, 0)) tasks.start();
    const Index slice = plan.channels_last ? task / blocks : task % job.slices;
    const Index channel = block * (plan.channels_last ? task % blocks : task / job.slices);
    const Index first = (job.first_slice + slice) * plan.bands_per_slice;
    ChannelBand<T> band{plan, 0, channel, min(block, job.input().shape[1] - channel), 0, 0, bands == 1};
    tasks.begin(band);
    for (Index i = first; i < min(first + plan.bands_per_slice, job.input().shape[0] * bands); ++i) {
      band.image = i / bands, band.top = i % bands * plan.band_rows;
      band.bottom = min(band.top + plan.band_rows, height);
      tasks.run(band);
    }
    tasks.end(band, slice);
  });
}

}  // namespace
}  // namespace fastconv
