// Copies the input of one block of outputs, borders included, into the layout that a direct sum walks.
#pragma once

#include "kernels/rows/interface.hpp"
#include "kernels/source.hpp"

namespace fastconv {
namespace {

// One axis of a packed block, on which consecutive outputs read consecutive places whatever the stride.
// Run r holds every stride-th sample from tap r on, and serves taps r, r + runs and so on. The planner picks
// a run for each phase of the stride or, where the dilation is wider than the block, for each tap.
struct PackedAxis {
  PackedAxis() = default;
  PackedAxis(const Axis& axis, Index runs, Index outputs)
      : runs(runs),
        shift(runs < axis.kernel ? runs * axis.dilation / axis.stride : 1),
        halo((axis.kernel - 1) / runs * shift),
        length(outputs + halo) {}

  Index place(Index tap) const { return runs == 1 ? tap * shift : tap % runs * length + tap / runs * shift; }
  Index size() const { return runs * length; }

  Index runs, shift, halo, length;
};

// A block of input as (channel, image, depth, height, width), with pitches in elements.
struct PackedLayout {
  PackedLayout(const DirectRows& plan, Index lanes) {
    const Index outputs[3] = {plan.block[1], round_up(plan.block[2], plan.tile_rows),
                              round_up(plan.block[3], lanes)};
    for (int a = 0; a < 3; ++a) axes[a] = PackedAxis(plan.problem.axes[a], plan.runs[a], outputs[a]);
    axes[2].length = round_up(axes[2].length, lanes);
    row = axes[2].size();
    plane = row * axes[1].size();
    image = plane * axes[0].size();
    channel = (image * plan.block[0] / lanes | 1) * lanes;  // odd, to spread channels over the cache's sets
  }

  PackedAxis axes[3];
  Index row, plane, image, channel;
};

// Positions start, start + step and so on along one axis.
struct Samples {
  Index start, step, count;
  Index pixel;  // see DirectRows
};

// Reads `rows` lines that lie `row_stride` bytes apart, `count` elements of each.
template <class T>
FC_INLINE void read_rectangle(const Source<T>& source, const char* corner, Index row_stride, Index rows,
                              Index stride, Index count, T* target, Index pitch) {
  constexpr Index L = kLanes<T>;
  if (source.native && stride == sizeof(T)) {
    const Index whole = (count - 1) / L * L;
    for (Index y = 0; y < rows; ++y, corner += row_stride, target += pitch) {
      for (Index x = 0; x < whole; x += L) store(target + x, in_register(load<T>(corner + x * sizeof(T))));
      store_first(target + whole, load_first<T>(corner + whole * sizeof(T), count - whole), count - whole);
    }
    return;
  }
  // In a transposed array each element of a line has a cache line to itself, which the next rows share.
  const bool transposed = max(row_stride, -row_stride) < max(stride, -stride);
  if (transposed && source.native && row_stride == sizeof(T)) {
    for (; count >= L; count -= L, corner += L * stride, target += L) {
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
    }
  }
  const Index piece = transposed ? 8 : count;
  for (Index x = 0; x < count; x += piece) {
    for (Index y = 0; y < rows; ++y) {
      source.read(corner + y * row_stride + x * stride, stride, min(piece, count - x),
                  target + y * pitch + x);
    }
  }
}

// Fills the places of each row that lie past the left and right edges.
template <class T>
FC_INLINE void extend_rows(const Source<T>& source, const char* line, Index row_stride, Index rows,
                           Samples across, Inside within, T* target, Index pitch) {
  if (source.boundary == Boundary::constant) {
    for (Index y = 0; y < rows; ++y, target += pitch) {
      if (within.first > 0) fill_run(target, within.first, source.fill);
      if (within.last < across.count) fill_run(target + within.last, across.count - within.last, source.fill);
    }
    return;
  }
  for (Index i = 0; i < across.count; ++i) {
    if (i == within.first && (i = within.last) == across.count) break;
    const Index position = across.start + i * across.step, pixel = across.pixel;
    const Index part = pixel == 1 ? 0 : (position % pixel + pixel) % pixel;
    const Index x =
        fold((position - part) / pixel, source.array.shape[4] / pixel, source.boundary) * pixel + part;
    const Index packed = x - across.start;
    if (across.step == 1 && packed >= within.first && packed < within.last) {
      for (Index y = 0; y < rows; ++y) target[y * pitch + i] = target[y * pitch + packed];
    } else {
      const char* column = line + x * source.array.strides[4];
      for (Index y = 0; y < rows; ++y) source.read(column + y * row_stride, 0, 1, target + y * pitch + i);
    }
  }
}

// Packs a grid of samples from one plane of a volume. With `sides_ready`, the places past the left and
// right edges hold the fill value already.
template <class T>
FC_NOINLINE void pack_plane(const Source<T>& source, const char* volume, Index z, Samples down,
                            Samples across, bool sides_ready, T* target, Index pitch) {
  const Index* strides = source.array.strides;
  const Inside rows = inside(down.start, down.step, down.count, source.array.shape[3]);
  const Inside columns = inside(across.start, across.step, across.count, source.array.shape[4]);
  const Index row_stride = down.step * strides[3];
  for (Index y = 0, height; y < down.count; y += height, target += height * pitch) {
    const char* line = source.line(volume, z, down.start + y * down.step);
    height = line && y == rows.first && y < rows.last ? rows.last - y : 1;
    if (!line) {
      fill_run(target, across.count, source.fill);
      continue;
    }
    if (columns.first < columns.last) {
      read_rectangle(source, line + (across.start + columns.first * across.step) * strides[4], row_stride,
                     height, across.step * strides[4], columns.last - columns.first, target + columns.first,
                     pitch);
    }
    if (!sides_ready) extend_rows(source, line, row_stride, height, across, columns, target, pitch);
  }
}

}  // namespace
}  // namespace fastconv
