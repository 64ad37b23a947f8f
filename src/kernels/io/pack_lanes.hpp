// Packs several channels of a box at once, side by side at each sample.
#pragma once

#include "kernels/io/pack.hpp"
#include "kernels/simd/interleave.hpp"

namespace fastconv {
namespace {

// The target's cells start with channels that are adjacent in the array.
template <class T>
void pack_pixels(const Source<T>& source, const char* volume, const Box& box, Index channels,
                 const Target<T>& target) {
  const Index size = source.array.itemsize;
  pack(source, box, target, [&](Index offset, Index rows, Index count, T* to) {
    const Index together = box.stride == channels * size && target.cell == channels ? count : 1;
    const Index stride = box.stride, cell = target.cell, length = together * channels;
    const bool native = source.native;
    for (Index y = 0; y < rows; ++y, offset += box.row_stride, to += target.pitch) {
      if (native &&
          length <= kLanes<T>) {  // too short for a loop of its own, or for the processor to prefetch
        const char* from = volume + offset;
        for (Index x = 0, ahead = box.row_stride; x < count; x += together, from += stride) {
          store_first(to + x * cell, load_first<T>(from, length), length);
          __builtin_prefetch(from + 2 * ahead, 0, 2);
        }
        continue;
      }
      for (Index x = 0; x < count; x += together) {
        const char* from = volume + offset + x * stride;
        native ? copy_run<T>(from, length, to + x * cell) : source.read(from, size, length, to + x * cell);
      }
    }
  });
}

// Each lane takes a plane, of `lanes` that lie `lane_stride` bytes apart. `staging` holds kLanes<T> rows.
template <class T>
void pack_planes(const Source<T>& source, const char* volume, Index lane_stride, Index lanes, const Box& box,
                 Vec<T>* vectors, Index pitch, T* staging) {
  constexpr Index L = kLanes<T>;
  const Index stride = box.stride, ahead = max<Index>(2 * box.row_stride, 256);
  const bool contiguous = source.native && stride == sizeof(T);
  const auto copy = [=, &source, &box](Index offset, Index rows, Index count, T* to) FC_LAMBDA_INLINE {
    const char* from = volume + offset;
    Vec<T>* target = reinterpret_cast<Vec<T>*>(to);
    // Short rows would leave most of each transposed square empty.
    if (contiguous && box.row_stride == count * stride)
      return interleave<T>(from, lane_stride, lanes, count * rows, {target, 1, count, pitch}, ahead);
    for (; rows > 0; --rows, from += box.row_stride, target += pitch) {
      if (source.native && lane_stride == sizeof(T)) {
        for (Index i = 0; i < count; ++i) {
          target[i] = lanes == L ? load<T>(from + i * stride) : load_first<T>(from + i * stride, lanes);
          __builtin_prefetch(from + i * stride + ahead, 0, 2);
        }
      } else if (contiguous) {
        interleave<T>(from, lane_stride, lanes, count, {target}, ahead);
      } else {
        for (Index lane = 0; lane < lanes; ++lane) {
          prefetch_run(from + lane * lane_stride + ahead, count * stride);
          source.read(from + lane * lane_stride, stride, count, staging + lane * count);
        }
        interleave<T>(reinterpret_cast<const char*>(staging), count * sizeof(T), lanes, count, {target});
      }
    }
  };
  pack(source, box, Target<T>{reinterpret_cast<T*>(vectors), pitch * L, L}, copy);
}

}  // namespace
}  // namespace fastconv
