// Winograd's products with 3x3 or 3x3x3 filters that are stored as they came, and transformed on the way to
// the multipliers. Their spectra would be four to eight times as large, and can take longer to fetch than to
// make.
#pragma once

#include "kernels/layer/short_tiles.hpp"

namespace fastconv {
namespace {

constexpr Index kTapsInSlice = 9;

// Some channels of a panel, as [channel][slice][tap][column].
template <class T>
struct FilterSlices {
  const Vec<T>* taps;
  Index channels, columns;
  const Vec<T> (*gains)[3];  // for each column and slice
};

// Transforms the weighted sum of each filter's slices. The result is [point][channel][column].
template <int Slices, int Down, int Across, class T>
FC_NOINLINE void transform_slices(const FilterSlices<T>& filters, Vec<T>* spectra, Index point_step) {
  const auto [first, channels, columns, gains] = filters;
  for (Index channel = 0; channel < channels; ++channel) {
    for (Index column = 0; column < columns; ++column) {
      const Vec<T>* tap = first + channel * Slices * kTapsInSlice * columns + column;
      Vec<T> rows[3][Across];
      FC_UNROLL
      for (int i = 0; i < Slices * kTapsInSlice; ++i, tap = advance(tap, columns)) {
        Vec<T>& sum = rows[i / 3 % 3][i % 3];
        sum = i < kTapsInSlice ? *tap * gains[column][0] : sum + *tap * gains[column][i / kTapsInSlice];
      }
      FC_UNROLL
      for (int y = 0; y < 3; ++y) winograd_filter<3, T>(rows[y]);
      Vec<T>* target = spectra++;
      FC_UNROLL
      for (int u = 0; u < Across; ++u) {
        Vec<T> points[Down] = {rows[0][u], rows[1][u], rows[2][u]};
        winograd_filter<3, T>(points);
        FC_UNROLL
        for (int v = 0; v < Down; ++v, target = advance(target, point_step)) *target = points[v];
      }
    }
  }
}

// So few 6x6 tiles that a column of their products fills the registers. Spectra then never leave them.
constexpr int kFewTiles = 4;

// Adds the channels in a range to column u of the products. At the Edge, the transform across only picks a
// tap.
template <bool Edge, class T>
FC_NOINLINE void multiply_column(const Product<T>& p, Index u, Range channels, Prefetch prefetch) {
  using V = Vec<T>;
  const T across = T(u < 3 ? kInner : kOuter) * (u % 2 ? 1 : -1);
  const Index point_step = p.site_point_step;
  const V* taps = p.weights + channels.start * kTapsInSlice + (u == 5 ? 2 : 0);
  V sums[6][kFewTiles];
  FC_UNROLL
  for (int i = 0; i < 6 * kFewTiles; ++i) sums[i / kFewTiles][i % kFewTiles] = V{};
  for (Index k = channels.start; k < channels.stop; k += kLanes<T>) {
    const T* data[kFewTiles];
    FC_UNROLL
    for (int t = 0; t < kFewTiles; ++t)
      data[t] = p.sites[min<Index>(t, p.rows - 1)] + p.offsets[k] + 6 * u * point_step;
    for (Index left = min<Index>(kLanes<T>, channels.stop - k); left > 0; --left, taps += kTapsInSlice) {
      prefetch(), prefetch();
      V g[3];
      FC_UNROLL
      for (int y = 0; y < 3; ++y) {
        const V* row = taps + 3 * y;
        g[y] = in_register(Edge ? row[0] : (row[2] * across + row[1]) * across + row[0]);
      }
      const auto add = [&](int v, V weight) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (int t = 0; t < kFewTiles; ++t) sums[v][t] += weight * data[t][v * point_step];
      };
      const auto add_pair = [&](int v, T point) FC_LAMBDA_INLINE {
        const V even = g[0] + g[2] * (point * point);
        add(v, even + g[1] * point), add(v + 1, even - g[1] * point);
      };
      add(0, g[0]), add(5, g[2]), add_pair(1, kInner), add_pair(3, kOuter);
      FC_UNROLL
      for (int t = 0; t < kFewTiles; ++t) data[t] = advance(data[t], 1);
    }
  }
  FC_UNROLL
  for (int v = 0; v < 6; ++v) {
    V* out = p.out + (6 * u + v) * p.out_point_step;
    const T factor = T(kPointFactors[u] * kPointFactors[v]);
    FC_UNROLL
    for (int t = 0; t < kFewTiles; ++t)
      out[t * p.row_step] = (channels.start ? out[t * p.row_step] : V{}) + sums[v][t] * factor;
  }
}

template <class T>
class StreamedFilters {
  using V = Vec<T>;
  static constexpr Index kChannels = 64;  // transformed at a time

 public:
  StreamedFilters(const LayerPlan& plan, Arena& arena)
      : plan_(plan),
        area_(plan.tile[0] * plan.tile[1]),
        point_step_(odd_lines(kChannels * plan.columns)),
        spectra_(arena.take<V>(plan.stream_filters ? area_ * point_step_ : 0)) {}

  static bool suits(const LayerPlan& plan) {
    const auto plain = [](const Window& axis) {
      return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
    };
    return plan.algorithm == Algorithm::winograd && !plan.fused_product && plain(plan.windows[1]) &&
           plain(plan.windows[2]) && plan.windows[0].kernel == (plan.tile_depth > 1 ? 3 : 1);
  }

  // The points at depth z of some channels' spectra. Each column is multiplied by its factor, if there are
  // any.
  void transform(const V* taps, Index channels, Index columns, const V* factors, Index z, V* spectra,
                 Index point_step) const {
    V gains[kMaxColumns][3];
    for (Index slice = 0; slice < 3; ++slice) {
      const T gain = slice_gain(z, slice);
      for (Index i = 0; i < columns; ++i) gains[i][slice] = factors ? factors[i] * gain : broadcast(gain);
    }
    (plan_.tile_depth == 1 ? transformer<1>() : transformer<3>())({taps, channels, columns, gains}, spectra,
                                                                  point_step);
  }

  // `whole` is the product at all of a tile's points, but has the taps for its weights.
  void multiply_all(const Product<T>& whole, const V* factors, const ShortTiles<T>& short_tiles) const {
    if constexpr (kRegisters >= 32) {
      if (plan_.batch <= kFewTiles && plan_.columns == 1 && area_ == 36 && plan_.tile_depth == 1 && !factors)
        return multiply_few(whole);
    }
    const Index depth = plan_.tile_depth, columns = whole.columns,
                channel_step = plan_.windows[0].kernel * kTapsInSlice * columns;
    const Index register_tiles = ceil_div(whole.rows, rows_for(columns));
    Product<T> part = whole;
    part.weights = spectra_, part.weight_point_step = point_step_, part.points = area_;
    part.site_point_step *= depth, part.out_point_step *= depth;
    for (Index first = 0; first < whole.depth; first += kChannels) {
      const V* taps = whole.weights + first * channel_step;
      part.offsets = whole.offsets + first, part.depth = min(kChannels, whole.depth - first),
      part.add = first > 0;
      const Index bytes = part.depth * channel_step * kVectorBytes / depth;  // to fetch during each product
      for (Index z = 0; z < depth; ++z) {
        transform(taps, part.depth, columns, factors, z, spectra_, point_step_);
        part.shift = z * whole.site_point_step, part.out = whole.out + z * whole.out_point_step;
        part.upcoming = {reinterpret_cast<const char*>(taps + part.depth * channel_step) + z * bytes,
                         ceil_div(bytes, area_ * part.depth * register_tiles)};
        short_tiles.multiply_needed(part, z, depth);
      }
    }
  }

 private:
  T slice_gain(Index z, Index slice) const {
    T four[4] = {}, six[6] = {};
    four[slice] = six[slice] = 1;
    winograd_filter<3, T>(four), winograd_filter<3, T>(six);
    return plan_.tile_depth == 1 ? 1 : plan_.tile_depth == 4 ? four[z] : six[z];
  }

  template <int Slices>
  auto transformer() const {
    const auto [down, across] = plan_.tile;
    if (down == 4) return across == 4 ? transform_slices<Slices, 4, 4, T> : transform_slices<Slices, 4, 6, T>;
    return across == 4 ? transform_slices<Slices, 6, 4, T> : transform_slices<Slices, 6, 6, T>;
  }

  static void multiply_few(const Product<T>& p) {
    constexpr Index kPace = kTapsInSlice * kVectorBytes / 12;  // six columns, which each fetch twice
    for (Index first = 0; first < p.depth; first += kChannels) {
      const Range channels = {first, min(first + kChannels, p.depth)};
      const char* ahead = reinterpret_cast<const char*>(p.weights + (first + 2 * kChannels) * kTapsInSlice);
      for (Index u = 0; u < 6; ++u, ahead += 2 * kPace * (channels.stop - first))
        (u % 5 ? multiply_column<false, T> : multiply_column<true, T>)(p, u, channels, {ahead, kPace});
    }
  }

  const LayerPlan& plan_;
  const Index area_, point_step_;
  V* const spectra_;
};

}  // namespace
}  // namespace fastconv
