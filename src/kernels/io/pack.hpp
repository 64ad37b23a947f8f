// The input as an endless grid: copies lines and rectangles of it, with whatever lies past its edges filled
// in. Every family of kernels reads its padding through here.
#pragma once

#include "kernels/io/convert.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

// `array` is (image, channel, depth, height, width). A volume is the address of one channel of one image.
template <class T>
struct Source {
  explicit Source(const Array& array, Boundary boundary = Boundary::constant, T fill = 0, Index pixel = 1)
      : array(array),
        boundary(boundary),
        fill(fill),
        pixel(pixel),
        read(run_reader<T>(array)),
        native(holds<T>(array)) {}

  const char* volume(Index image, Index channel) const {
    return array.data + image * array.strides[0] + channel * array.strides[1];
  }

  // Null where the whole line is the fill value.
  FC_INLINE const char* line(const char* volume, Index z, Index y) const {
    z = fold(z, array.shape[2], boundary);
    y = fold(y, array.shape[3], boundary);
    return z < 0 || y < 0 ? nullptr : volume + z * array.strides[2] + y * array.strides[3];
  }

  FC_INLINE Index column(Index x) const {
    if (pixel == 1) return fold(x, array.shape[4], boundary);
    const Index part = (x % pixel + pixel) % pixel;
    return fold((x - part) / pixel, array.shape[4] / pixel, boundary) * pixel + part;
  }

  FC_INLINE T value(const char* address) const {
    if (native) return read_element<T>(address);
    T converted;
    read(address, 0, 1, &converted);
    return converted;
  }

  FC_INLINE bool pads_with_fill() const { return boundary == Boundary::constant || array.shape[4] == 0; }

  FC_INLINE void read_line(const char* line, Samples x, T* target) const {
    if (!line) return fill_run(target, x.count, fill);
    const Index stride = array.strides[4];
    const auto outside = [&](Index first, Index last) FC_LAMBDA_INLINE {
      if (pads_with_fill()) return fill_run(target + first, last - first, fill);
      for (Index i = first; i < last; ++i)
        read(line + column(x.start + i * x.step) * stride, 0, 1, target + i);
    };
    const auto [first, last] = inside(x, array.shape[4]);
    if (first > 0) outside(0, first);
    if (first < last) {
      const char* start = line + (x.start + first * x.step) * stride;
      native&& x.step* stride == sizeof(T) ? copy_run<T>(start, last - first, target + first)
                                           : read(start, x.step * stride, last - first, target + first);
    }
    if (last < x.count) outside(last, x.count);
  }

  const Array& array;
  const Boundary boundary;
  const T fill;
  const Index pixel;  // how many elements along the width stay together when the boundary wraps or reflects
  const RunReader<T> read;
  const bool native;
};

// A rectangle of samples at one depth, and its part inside the array. It is worked out once and then read
// from many volumes.
struct Box {
  template <class T>
  FC_INLINE Box(const Source<T>& source, Index z, Samples y, Samples x)
      : y(y),
        x(x),
        z(fold(z, source.array.shape[2], source.boundary)),
        down(inside(y, source.array.shape[3])),
        across(inside(x, source.array.shape[4])),
        // A lone sample's step may be huge.
        row_stride(down.count() > 1 ? y.step * source.array.strides[3] : 0),
        stride((across.count() > 1 ? x.step : 1) * source.array.strides[4]) {
    if (this->z < 0 || down.count() == 0 || across.count() == 0) {
      down = across = {0, 0};
    } else {
      offset = offset_of(source.array, y.start + down.first * y.step, x.start + across.first * x.step);
    }
  }

  Index offset_of(const Array& array, Index row, Index column) const {
    return z * array.strides[2] + row * array.strides[3] + column * array.strides[4];
  }

  Samples y, x;
  Index z;
  Inside down, across;
  Index row_stride, stride;  // in bytes
  Index offset = 0;          // from the volume to the first sample inside
};

// The places outside the array that hold the fill value already: those left and right of it, or all.
enum class Ready { none, sides, margins };

// Where a box is copied to: rows `pitch` values apart, with `cell` values for each sample.
template <class T>
struct Target {
  T* values;
  Index pitch, cell = 1;
  Ready ready = Ready::none;

  T* at(Index y, Index x) const { return values + y * pitch + x * cell; }
};

template <class T>
FC_INLINE void fill_margins(const Box& box, const Target<T>& target, T fill) {
  const Index cell = target.cell, after = box.x.count - box.across.last;
  for (Index y = 0; y < box.y.count && target.ready != Ready::margins; ++y) {
    if (y < box.down.first || y >= box.down.last) {
      fill_run(target.at(y, 0), box.x.count * cell, fill);
    } else if (target.ready == Ready::none) {
      if (box.across.first > 0) fill_run(target.at(y, 0), box.across.first * cell, fill);
      if (after > 0) fill_run(target.at(y, box.across.last), after * cell, fill);
    }
  }
}

template <class T, class Copy>
FC_NOINLINE void fold_margins(const Source<T>& source, const Box& box, const Target<T>& target, Copy copy) {
  const Array& array = source.array;
  const Inside across = box.across;
  const auto row = [&](Index y) {
    return fold(box.y.start + y * box.y.step, array.shape[3], source.boundary);
  };
  for (Index y = 0; y < box.y.count && across.count() > 0; ++y) {
    if (y == box.down.first && (y = box.down.last) == box.y.count) break;
    copy(box.offset_of(array, row(y), box.x.start + across.first * box.x.step), 1, across.count(),
         target.at(y, across.first));
  }
  for (Index x = 0; x < box.x.count; ++x) {
    if (x == across.first && (x = across.last) == box.x.count) break;
    const Index column = source.column(box.x.start + x * box.x.step), copied = column - box.x.start;
    if (box.x.step == 1 && target.cell == 1 && copied >= across.first && copied < across.last) {
      for (Index y = 0; y < box.y.count; ++y) *target.at(y, x) = *target.at(y, copied);
    } else {
      for (Index y = 0; y < box.y.count; ++y)
        copy(box.offset_of(array, row(y), column), 1, 1, target.at(y, x));
    }
  }
}

// Fills a target from a box. copy(bytes from the volume, rows, columns, values) moves a rectangle that lies
// inside the array, with the box's strides.
template <class T, class Copy>
FC_INLINE void pack(const Source<T>& source, const Box& box, const Target<T>& target, Copy copy) {
  if (box.down.count() > 0)
    copy(box.offset, box.down.count(), box.across.count(), target.at(box.down.first, box.across.first));
  if (box.down.count() == box.y.count && box.across.count() == box.x.count) return;
  source.pads_with_fill() ? fill_margins(box, target, source.fill) : fold_margins(source, box, target, copy);
}

// The processor follows a long run by itself, but cannot guess the jump from one short run to the next.
FC_INLINE void prefetch_run(const char* start, Index bytes) {
  for (Index i = 0; i < min<Index>(bytes + 63, 1024); i += 64) __builtin_prefetch(start + i, 0, 2);
}

// In a transposed array each element of a line has a cache line to itself, which the next rows share.
template <class T>
FC_NOINLINE void copy_transposed(const Source<T>& source, const char* corner, const Box& box, Index rows,
                                 Index count, T* target, Index pitch) {
  constexpr Index L = kLanes<T>, kPiece = 8;
  const Index stride = box.stride;
  for (; count >= L && source.native && box.row_stride == sizeof(T); count -= L, corner += L * stride) {
    for (Index y = 0; y < rows; y += L) {
      const Index height = min(L, rows - y);
      Vec<T> square[L];
      FC_UNROLL
      for (int i = 0; i < L; ++i) square[i] = load_first<T>(corner + y * sizeof(T) + i * stride, height);
      transpose(square);
      FC_UNROLL
      for (int i = 0; i < L; ++i) {
        if (i < height) store(target + (y + i) * pitch, square[i]);
      }
    }
    target += L;
  }
  for (Index x = 0; x < count; x += kPiece) {
    for (Index y = 0; y < rows; ++y)
      source.read(corner + y * box.row_stride + x * stride, stride, min(kPiece, count - x),
                  target + y * pitch + x);
  }
}

// Packs one plain value for each sample. A later read will be `ahead` bytes further on.
template <class T>
FC_INLINE void pack_values(const Source<T>& source, const char* volume, const Box& box,
                           const Target<T>& target, Index ahead = 0) {
  const Index stride = box.stride, row_stride = box.row_stride, pitch = target.pitch;
  const bool contiguous = source.native && stride == sizeof(T);
  pack(source, box, target, [&, volume](Index offset, Index rows, Index count, T* to) FC_LAMBDA_INLINE {
    const char* from = volume + offset;
    if (!contiguous && rows > 1 && max(row_stride, -row_stride) < max(stride, -stride))
      return copy_transposed(source, from, box, rows, count, to, pitch);
    if (row_stride == count * stride && pitch == count) count *= rows, rows = 1;
    if constexpr (sizeof(T) >= 4) {
      if (rows > 1 && source.native && can_pick<T>(stride, count)) {
        for (Index y = 0; ahead && y < rows; ++y) prefetch_run(from + y * row_stride + ahead, count * stride);
        return pick_rows(from, stride / sizeof(T), count, to, rows, row_stride, pitch);
      }
    }
    for (; rows > 0; --rows, from += row_stride, to += pitch) {
      if (ahead) prefetch_run(from + ahead, count * stride);
      contiguous ? copy_run<T>(from, count, to) : source.read(from, stride, count, to);
    }
  });
}

}  // namespace
}  // namespace fastconv
