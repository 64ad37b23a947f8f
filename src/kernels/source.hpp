// The input as an endless grid: reads lines of it, with whatever lies past its edges filled in.
#pragma once

#include "kernels/convert.hpp"
#include "kernels/geometry.hpp"

namespace fastconv {
namespace {

// Where position i of an extended axis lies in the array, or -1 for the fill value.
FC_INLINE Index fold(Index i, Index size, Boundary boundary) {
  if (i >= 0 && i < size) return i;
  if (boundary == Boundary::constant || size == 0) return -1;
  if (boundary == Boundary::nearest || size == 1) return i < 0 ? 0 : size - 1;
  const Index period = boundary == Boundary::wrap      ? size
                       : boundary == Boundary::reflect ? 2 * size
                                                       : 2 * size - 2;
  i = (i % period + period) % period;
  return i < size ? i : boundary == Boundary::reflect ? period - 1 - i : period - i;
}

// Of the positions start + i * step for i in [0, count), those in [first, last) lie inside the array.
struct Inside {
  Index first, last;
};

FC_INLINE Inside inside(Index start, Index step, Index count, Index size) {
  const auto steps_to = [&](Index position) {
    const Index distance = max<Index>(position - start, 0);
    return min(count, step == 1 ? distance : ceil_div(distance, step));
  };
  return {steps_to(0), steps_to(size)};
}

// `array` is (image, channel, depth, height, width). A volume is the address of one channel of one image.
template <class T>
struct Source {
  explicit Source(const Array& array, Boundary boundary = Boundary::constant, T fill = 0)
      : array(array), boundary(boundary), fill(fill), read(run_reader<T>(array)), native(holds<T>(array)) {}

  const char* volume(Index image, Index channel) const {
    return array.data + image * array.strides[0] + channel * array.strides[1];
  }

  // Null where the whole line is the fill value.
  FC_INLINE const char* line(const char* volume, Index z, Index y) const {
    z = fold(z, array.shape[2], boundary);
    y = fold(y, array.shape[3], boundary);
    return z < 0 || y < 0 ? nullptr : volume + z * array.strides[2] + y * array.strides[3];
  }

  // Reads positions x, x + step, ... of a line.
  FC_INLINE void read_line(const char* line, Index x, Index step, Index count, T* target) const {
    if (!line) return fill_run(target, count, fill);
    const Index stride = array.strides[4];
    const auto [first, last] = inside(x, step, count, array.shape[4]);
    if (first > 0) read_outside(line, x, step, first, target);
    if (first < last) {
      const char* start = line + (x + first * step) * stride;
      if (native && step * stride == sizeof(T)) {
        copy_run<T>(start, last - first, target + first);
      } else {
        read(start, step * stride, last - first, target + first);
      }
    }
    if (last < count) read_outside(line, x + last * step, step, count - last, target + last);
  }

  const Array& array;
  const Boundary boundary;
  const T fill;
  const RunReader<T> read;
  const bool native;

 private:
  FC_INLINE void read_outside(const char* line, Index x, Index step, Index count, T* target) const {
    if (boundary == Boundary::constant || array.shape[4] == 0) return fill_run(target, count, fill);
    for (Index i = 0; i < count; ++i) {
      read(line + fold(x + i * step, array.shape[4], boundary) * array.strides[4], 0, 1, target + i);
    }
  }
};

}  // namespace
}  // namespace fastconv
