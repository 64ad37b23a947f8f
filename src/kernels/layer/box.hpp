// Copies a rectangle of the input, with zeros past its edges, as plain values or with a plane in each lane.
#pragma once

#include "kernels/interleave.hpp"

namespace fastconv {
namespace {

// Positions start, start + step, and so on.
struct Run {
  Index start, step, count;
};

// A rectangle, clipped to the array. It is worked out once and then read from many planes.
struct Box {
  FC_INLINE Box(const Array& array, Index z, Run y, Run x)
      : rows(y.count),
        width(x.count),
        row_stride(y.step * array.strides[3]),
        stride(x.step * array.strides[4]),
        down(inside(y.start, y.step, y.count, array.shape[3])),
        across(inside(x.start, x.step, x.count, array.shape[4])) {
    if (z < 0 || z >= array.shape[2] || down.first == down.last || across.first == across.last) {
      down = across = {0, 0};
    } else {
      offset = z * array.strides[2] + (y.start + down.first * y.step) * array.strides[3] +
               (x.start + across.first * x.step) * array.strides[4];
    }
  }

  Index height() const { return down.last - down.first; }
  Index length() const { return across.last - across.first; }
  bool is_one_run() const { return row_stride == length() * stride; }

  // For a target of `size` values a position.
  template <class T>
  FC_INLINE void clear_margins(T* target, Index pitch, Index size = 1) const {
    if (height() == rows && length() == width) return;
    for (Index y = 0; y < rows; ++y, target += pitch) {
      if (y < down.first || y >= down.last) {
        fill_run(target, width * size, T(0));
        continue;
      }
      if (across.first > 0) fill_run(target, across.first * size, T(0));
      if (across.last < width) fill_run(target + across.last * size, (width - across.last) * size, T(0));
    }
  }

  Index rows, width, row_stride, stride;
  Inside down, across;
  Index offset = 0;  // bytes from the volume to the first position inside
};

// The processor follows a long run by itself, but cannot guess the jump from one short run to the next.
FC_INLINE void prefetch_run(const char* start, Index bytes) {
  for (Index i = 0; i < min<Index>(bytes + 63, 1024); i += 64) __builtin_prefetch(start + i, 0, 2);
}

// A later read will be `ahead` bytes further on.
template <class T>
FC_INLINE void read_box(const Source<T>& source, const char* volume, const Box& box, T* target, Index pitch,
                        Index ahead) {
  box.clear_margins(target, pitch);
  const bool merged = box.is_one_run() && pitch == box.length(),
             contiguous = source.native && box.stride == sizeof(T);
  const Index length = box.length() * (merged ? box.height() : 1), stride = box.stride,
              row_stride = box.row_stride;
  const char* from = volume + box.offset;
  target += box.down.first * pitch + box.across.first;
  for (Index y = merged ? 1 : box.height(); y > 0; --y, from += row_stride, target += pitch) {
    prefetch_run(from + ahead, length * stride);
    contiguous ? copy_run<T>(from, length, target) : source.read(from, stride, length, target);
  }
}

// Keeps `channels` channels, which are adjacent in the array, together at each position.
template <class T>
void read_pixels(const Source<T>& source, const char* volume, const Box& box, Index channels, T* target,
                 Index pitch) {
  box.clear_margins(target, pitch, channels);
  const Index size = source.array.itemsize, together = box.stride == channels * size ? box.length() : 1;
  target += box.down.first * pitch + box.across.first * channels;
  for (Index y = 0; y < box.height(); ++y) {
    for (Index x = 0; x < box.length(); x += together) {
      source.read(volume + box.offset + y * box.row_stride + x * box.stride, size, together * channels,
                  target + y * pitch + x * channels);
    }
  }
}

// Reads `lanes` planes that lie `lane_stride` bytes apart. `staging` holds kLanes<T> rows of the box.
template <class T>
void read_planes(const Source<T>& source, const char* volume, Index lane_stride, Index lanes, const Box& box,
                 Vec<T>* target, Index pitch, T* staging) {
  box.clear_margins(reinterpret_cast<T*>(target), pitch * kLanes<T>, kLanes<T>);
  const Index length = box.length(), stride = box.stride, ahead = max<Index>(2 * box.row_stride, 256);
  const bool contiguous = source.native && stride == sizeof(T);
  const char* from = volume + box.offset;
  target += box.down.first * pitch + box.across.first;
  if (contiguous && box.is_one_run()) {  // short rows would leave most of each transposed square empty
    return interleave<T>(from, lane_stride, lanes, length * box.height(), {target, 1, length, pitch}, ahead);
  }
  for (Index y = 0; y < box.height(); ++y, from += box.row_stride, target += pitch) {
    if (source.native && lane_stride == sizeof(T)) {
      for (Index i = 0; i < length; ++i) {
        target[i] = lanes == kLanes<T> ? load<T>(from + i * stride) : load_first<T>(from + i * stride, lanes);
        __builtin_prefetch(from + i * stride + ahead, 0, 2);
      }
    } else if (contiguous) {
      interleave<T>(from, lane_stride, lanes, length, {target}, ahead);
    } else {
      for (Index lane = 0; lane < lanes; ++lane) {
        prefetch_run(from + lane * lane_stride + ahead, length * stride);
        source.read(from + lane * lane_stride, stride, length, staging + lane * length);
      }
      interleave<T>(reinterpret_cast<const char*>(staging), length * sizeof(T), lanes, length, {target});
    }
  }
}

}  // namespace
}  // namespace fastconv
