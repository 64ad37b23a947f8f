// The walk of unpool_walk.hpp with a stretch of a row in the lanes.
#pragma once

#include "kernels/gradient/unpool_walk.hpp"

namespace fastconv {
namespace {

// Some columns of dx, and every window over them, whose inputs fill one vector or two.
template <class T, int Side, int Stride, int Vectors, bool Careful>
struct StripColumn {
  static constexpr int L = kLanes<T>, kCovers = ceil_div(Side, Stride), kWritten = min(Vectors, Stride);
  static_assert(Stride <= 2, "a permutation takes two vectors");

  // Returns the sum of what it read.
  FC_INLINE Vec<T> read(const T* x, Vec<T> (&values)[Side]) const {
    const Vec<T> first = in_register(load_first<T>(x, Vectors == 1 ? inputs : L));
    const Vec<T> second = Vectors == 1 ? first : in_register(load_first<T>(x + L, inputs));
    repeat<Side>(0, [&](int j) FC_LAMBDA_INLINE {
      values[j] = Vectors == 1 ? picks[j](first) : picks[j](first, second);
    });
    return Vectors == 1 ? first : first + second;
  }

  FC_INLINE void fetch(const T* row, int) const {
    repeat<kWritten>(0, [&](int v) FC_LAMBDA_INLINE { __builtin_prefetch(row + v * L); });
  }

  FC_INLINE Vec<T> share(const T* dy) const { return load_first<T>(dy, shares); }

  FC_INLINE void write(T* dx, const Taps<T, Side, Careful>& row, Vec<T> share) const {
    Vec<T> parts[Side];
    row.template hand_out<0>(share, edges.highest, parts);
    if (Stride == 1) parts[0] = shifts[0](parts[0]);
    repeat<Side, Stride>(0,
                         [&](int j) FC_LAMBDA_INLINE { parts[j % Stride] += shifts[j / Stride](parts[j]); });
    repeat<kWritten>(0, [&](int v) FC_LAMBDA_INLINE {
      store_first(dx + v * L, Stride == 1 ? parts[0] : zips[v](parts[0], parts[1]), written[v]);
    });
  }

  Permutation<T> picks[Side];      // from columns to windows
  Permutation<T> shifts[kCovers];  // from windows to cells; the last lane never has a share
  Permutation<T> zips[kWritten];   // from cells to columns
  Edges<T, Side> edges;
  Index inputs, shares, written[kWritten];  // elements: of the last vector read, of dy, and of each written
};

// Columns of dx, with the windows over them and the columns of x that those read.
struct Stretch {
  Index start, end, first_window, last_window, first_input, last_input;
};

template <class T, int Side, int Stride, int Vectors, bool Careful = false>
FC_NOINLINE void walk_strip(const UnpoolingPlan& plan, const Descent& given, const PixelLanes<T>& lanes,
                            const Stretch& s, Index planes, const T* x, const T* dy, T* dx) {
  using Column = StripColumn<T, Side, Stride, Vectors, Careful>;
  constexpr int L = kLanes<T>;
  const Descent descent = given;
  const int channels = plan.channels, windows = s.last_window - s.first_window;
  const int corner = input_position(plan.horizontal, s.first_window), inputs = s.last_input - s.first_input;
  Column column;
  const Place left = lanes.pixel * Stride + int(corner - s.first_input);
  column.edges.set(-left, inputs - 1 - left);
  column.inputs = inputs * channels - (Vectors - 1) * L, column.shares = windows * channels;
  repeat<Side>(0, [&](int j) FC_LAMBDA_INLINE {
    const Place pixel = min(max(left + j, Place{}), broadcast(inputs - 1));
    column.picks[j] = PixelLanes<T>::taking(pixel * channels + lanes.channel);
  });
  repeat<Column::kWritten>(0, [&](int v) FC_LAMBDA_INLINE {
    const PixelLanes<T> own = v ? PixelLanes<T>(channels, L) : lanes;
    const Place offset = own.pixel + int(s.start - corner);
    column.written[v] = min<Index>(max<Index>((s.end - s.start) * channels - v * L, 0), L);
    column.zips[v] = PixelLanes<T>::taking((offset >> 1) * channels + own.channel + (offset & 1) * L);
  });
  repeat<Column::kCovers>(0, [&](int b) FC_LAMBDA_INLINE {
    const Place window = lanes.pixel - b + int(Stride == 1 ? s.start - corner : 0);
    const auto exists = Vec<unsigned>(window) < unsigned(windows);
    column.shifts[b] = PixelLanes<T>::taking(exists ? window * channels + lanes.channel : broadcast(L - 1));
  });
  Vec<T> total{};
  for (Index plane = 0; plane < planes; ++plane) {
    const Index at = plane * plan.rows * descent.width, pooled = plane * plan.output_rows * descent.outputs;
    total += walk_down<T, Side, Stride, Careful>(descent, column, x + at + s.first_input * channels,
                                                 dy + pooled + s.first_window * channels,
                                                 dx + at + s.start * channels);
  }
  if (!Careful && any_nan(total))
    walk_strip<T, Side, Stride, Vectors, true>(plan, given, lanes, s, planes, x, dy, dx);
}

template <class T, int Side, int Stride>
void walk_strips(const Unpooling& job, const PixelLanes<T>& lanes, const Band& band) {
  const UnpoolingPlan& plan = job.plan;
  const Window& across = plan.horizontal;
  const Descent descent(plan, band, plan.channels);
  const Index at = band.plane * plan.rows * descent.width, pixels = kLanes<T> / plan.channels;
  for (Stretch s{}; s.start < plan.columns; s.start = s.end) {
    s.first_window =
        min(max<Index>(s.start + across.before - Side + Stride, 0) / Stride, plan.output_columns - 1);
    s.last_window = min(s.first_window + plan.windows_per_step, plan.output_columns);
    s.first_input = max<Index>(input_position(across, s.first_window), 0);
    s.last_input = min(input_position(across, s.last_window - 1, Side - 1) + 1, plan.columns);
    s.end = s.last_window == plan.output_columns ? plan.columns : input_position(across, s.last_window);
    s.end = min(min(s.end, plan.columns), s.start + Stride * pixels);
    const bool wide = s.last_input - s.first_input > pixels;
    if (!wide) s.end = min(s.end, s.start + pixels);
    (wide ? walk_strip<T, Side, Stride, 2>
          : walk_strip<T, Side, Stride, 1>)(plan, descent, lanes, s, band.planes,
                                            reinterpret_cast<const T*>(job.x) + at,
                                            reinterpret_cast<const T*>(job.dy) +
                                                band.plane * plan.output_rows * descent.outputs,
                                            reinterpret_cast<T*>(job.dx) + at);
  }
}

}  // namespace
}  // namespace fastconv
